"""The connection to the job: finding it, the sockets' thread, and waiting. Start at `engine.py`."""
