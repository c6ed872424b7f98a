"""Calls that all workers make together: all-reduce, gather, broadcast, barriers and sync points."""
