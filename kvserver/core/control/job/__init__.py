"""What lasts for one job: its workers, their collective calls and their steps. Start at `job.py`."""
