"""The coordinator of a store, which runs at most one job at a time. Start at `coordinator.py`."""
