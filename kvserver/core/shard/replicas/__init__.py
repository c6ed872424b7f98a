"""Replicas of segments on other servers. Start at `roles.py`."""
