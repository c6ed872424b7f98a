"""When a push takes effect and a pull is answered. Start at `rounds.py`."""
