"""How a restarted coordinator takes over a store that has replicas. Start at `takeover.py`."""
