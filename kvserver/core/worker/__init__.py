"""A worker's protocol and transfers. Start at `worker.py`."""
