"""Turns the store's calls into operations of the core. Start at `pushpull/calls.py`."""
