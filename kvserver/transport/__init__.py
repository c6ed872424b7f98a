"""Sockets, authentication and the event loop, shared by servers and workers."""
