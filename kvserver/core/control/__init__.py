"""The coordinator: who is in the job, where keys live, and how the job ends. Start at `coordinator.py`."""
