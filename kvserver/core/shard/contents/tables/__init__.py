"""Sparse keys: tables with a fixed number of rows, and hashed ones. Start at `table.py`."""
