"""A server's share of the values, and its rounds. Start at `shard.py`."""
