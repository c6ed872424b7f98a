"""Decides what a persistent store writes to its data directory, and when. Start at `durability.py`."""
