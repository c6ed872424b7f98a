"""Drives the core's `Worker`: in the caller's thread for a local store, or over sockets."""
