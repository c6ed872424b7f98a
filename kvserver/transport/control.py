"""Control connections to the coordinator. They are encrypted, and never queue behind data connections.

Each peer opens two. One carries its messages. The other, the lifeline, carries only heartbeats: a thread
inside libzmq echoes the coordinator's pings, so a peer counts as alive even while its Python code holds the
GIL. ZeroMQ's own heartbeats run the other way on the lifeline, and tell the peer when the coordinator
freezes.

libzmq makes a broken connection again by itself. The peer then sends `JobSettings`, and both ends repeat the
messages that the other has not confirmed. To a coordinator that has been started again, a peer begins a new
`Conversation`. `listener` is the coordinator's end, and `dialer` a peer's.
"""

import zmq

LIFELINE = b"/lifeline"
HANDSHAKE_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
CONNECTION_ENDED = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
CONNECTION_EVENTS = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | CONNECTION_ENDED
# How long a closing socket may take to send its last messages.
LINGER_MS = 200
