"""Turns `push`, `pull` and the collective calls into operations of the core. Start at `calls.py`."""
