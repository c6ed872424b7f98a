"""Finds out which hosts can reach which, and how fast, for a job's start and for `kvstore check`."""
