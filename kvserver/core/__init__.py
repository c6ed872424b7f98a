"""The protocol logic of workers, servers and the coordinator. It uses no socket, clock, thread or torch.

Each state machine takes messages through its `receive` methods, and returns the messages to send when its
driver calls `drain`. Time comes in as an argument. The server, the client's thread, the `local` store and the
simulator all drive these same classes.
"""
