"""Sockets, authentication and the event loop. Servers and workers share this one driver."""
