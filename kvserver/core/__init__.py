"""The decisions of workers, servers and the coordinator. No socket, clock, thread or torch.

Each machine takes messages through `receive` methods, and hands over what it wants sent when its driver
calls `drain`. Time comes in as an argument. The server, the client's thread, the `local` store and the
simulator all drive these same classes.
"""
