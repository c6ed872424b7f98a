"""The path of `push`, `pull` and `pushpull`: arguments, plans and handles. Start at `calls.py`."""
