"""The process that loads and writes a persistent store's data directory. Start at `writer.py`."""
