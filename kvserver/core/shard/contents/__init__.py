"""What a segment stores, and how it is read out and written back. Start at `contents.py`."""
