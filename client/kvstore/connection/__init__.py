"""A worker's connection to its job: rendezvous, the socket thread and waiting. Start at `engine.py`."""
