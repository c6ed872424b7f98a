"""Reads and writes what the servers store for a key, outside any round."""
