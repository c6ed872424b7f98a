"""What lasts as long as the servers do: they, their keys, and the clients. Start at `store.py`."""
