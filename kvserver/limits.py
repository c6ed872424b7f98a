"""Every bound on a size, a queue or a wait. `docs/guarantees.md` lists those that users can meet."""

KIB = 1024
MIB = 1024 * KIB

WORKERS_MAX = 4096
SERVERS_MAX = 1024
# Processes of one server.
SHARDS_MAX = 32
# Workers that an elastic job may see in all its life.
JOINS_MAX = 65_536
KEYS_MAX = 4_000_000
KEY_BYTES_MAX = 4 * KIB
OBJECT_BYTES_MAX = 16 * MIB
TOKEN_BYTES_MAX = 4 * KIB
CONTROL_MESSAGE_BYTES_MAX = 256 * MIB
ERROR_CHARS_MAX = 4000
KEY_VALUES_MAX = 2**48
KEY_DIMENSIONS_MAX = 64

# A key is only ever cut at multiples of this many values. A key of one chunk is "small".
CHUNK_VALUES = 4096
# A table is cut at whole rows, about this many values apart. Seeded values depend on it: never change it.
TABLE_BLOCK_VALUES = 16 * CHUNK_VALUES
# Small keys lie side by side in pages, so that neighbours travel and are booked as one run.
PAGE_VALUES = 256 * CHUNK_VALUES
RUN_BYTES_MAX = 64 * KIB
# A key is spread over no more servers than can each get this much of it.
PIECE_BYTES_MIN = 256 * KIB
# The same among processes of one host, where spreading only shares out the work and fills no link.
HOST_PIECE_BYTES_MIN = 1 * MIB

MESSAGE_BYTES_MAX = 4 * MIB
WINDOW_BYTES_MAX = 64 * MIB
# A connection can make a port hold one frame before it has shown any credentials. Longer ones travel in
# pieces, which costs a copy, so a message's payloads are meant to fit.
CONTROL_FRAME_BYTES_MAX = 16 * KIB
DATA_FRAME_BYTES_MAX = MESSAGE_BYTES_MAX + 128 * KIB
# Such connections at each port, beyond those that the job's members have yet to make.
STRANGERS_MAX = 16
# Shared memory, for each direction between two processes of one host. Few neighbours get more each.
RING_BYTES_MIN = 4 * MIB
RING_BYTES_MAX = 16 * MIB

# The open files of a server, and those that come on top for each of its peers.
SERVER_FILES = 100
PEER_FILES = 4

# Host memory through which slices pass to and from GPUs.
PINNED_BYTES = 64 * MIB

# Copies that blocking pushes leave behind. Each counts at least `PUSH_COST_BYTES_MIN`.
PUSH_BUFFER_BYTES = 1024 * MIB
PUSH_COST_BYTES_MIN = 2 * KIB
# The keys behind a scope's `all_reduce` calls are freed once they are more than this.
COLLECTIVE_KEYS_MAX = 256
COLLECTIVE_BYTES_MAX = 64 * MIB
# What --max-memory sets aside for each process of a server, with its messages, and for torch in it.
PROCESS_BYTES = 96 * MIB
TORCH_BYTES = 256 * MIB
# Calls that one worker may have unfinished.
CALLS_MAX = 1_000_000

# How long a slice stays in shared memory, waiting for another to be added to, before it is copied out.
BORROW_S = 0.02
TIMEOUT_S = 1800.0
# Any time that a user gives. The system's timers overflow at about ten times this.
SECONDS_MAX = 10**9
HEARTBEAT_TIMEOUT_S = 10.0
# A wait says whom it is waiting for after this long, and again at that interval.
WAIT_LOG_S = 30.0
# The coordinator's clock: it pings every peer at each tick.
TICK_S = 0.2
PROBE_S = 0.5
# How long an elastic job that could start waits for more workers.
START_WAIT_S = 15.0
RELAY_START_S = 120.0
# How long a process that is ending waits for its peers to take note.
FAREWELL_S = 2.0
