"""Runs a torch optimizer on the servers. Start at `updates.py`."""
