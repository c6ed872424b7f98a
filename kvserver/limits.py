"""Limits on sizes, queues and waits. One that concerns a single module may stand at the top of that."""

KIB = 1024
MIB = 1024 * KIB

WORKERS_MAX = 4096
SERVERS_MAX = 1024
# Workers that sum their pushes together. A host with more sends several sums.
NEIGHBOURS_MAX = 32
# Processes of one server.
SHARDS_MAX = 32
# Workers that may join an elastic job over its whole run, and shards that may join any job.
JOINS_MAX = 65_536
# As senders to one another, shards are numbered from here.
FIRST_SHARD = 2**19
REPLICAS_MAX = 2
# Clients that are connected at one time. Their numbers follow those of all workers.
CLIENTS_MAX = 1024
FIRST_CLIENT = 2**20
KEYS_MAX = 4_000_000
KEY_BYTES_MAX = 4 * KIB
OBJECT_BYTES_MAX = 16 * MIB
TOKEN_CHARS_MAX = 4 * KIB
CONTROL_MESSAGE_BYTES_MAX = 256 * MIB
ERROR_CHARS_MAX = 4000
KEY_VALUES_MAX = 2**48
KEY_DIMENSIONS_MAX = 64

# A key is only ever cut at multiples of this many values. A key of one chunk is "small".
CHUNK_VALUES = 4096
# A table is cut at whole rows, about this many values apart. Seeded values depend on it: never change it.
TABLE_BLOCK_VALUES = 16 * CHUNK_VALUES
# A hashed table is cut at whole buckets of ids. Checkpoints depend on it: never change it.
HASH_BUCKETS = 1024
# Small keys are stored side by side in pages, so that adjacent keys are sent and tracked as one range.
PAGE_VALUES = 256 * CHUNK_VALUES
RUN_BYTES_MAX = 64 * KIB
# A key is split over servers only as far as each gets at least this much of it.
PIECE_BYTES_MIN = 256 * KIB
# The same limit among processes of one host, where splitting shares CPU work but adds no bandwidth.
HOST_PIECE_BYTES_MIN = 1 * MIB

MESSAGE_BYTES_MAX = 4 * MIB
WINDOW_BYTES_MAX = 64 * MIB
# Frames are limited because an unauthenticated connection can make a port buffer one. Longer frames are
# split, which costs a copy, so the data limit is large enough for a message's payloads.
CONTROL_FRAME_BYTES_MAX = 16 * KIB
DATA_FRAME_BYTES_MAX = MESSAGE_BYTES_MAX + 128 * KIB
# Unauthenticated connections allowed at each port, beyond those that the job's members have yet to make.
UNAUTHENTICATED_MAX = 16
# Shared memory for each direction between two processes of one host. Fewer local peers get more each.
RING_BYTES_MIN = 4 * MIB
RING_BYTES_MAX = 20 * MIB

# Host memory through which slices pass to and from GPUs.
PINNED_BYTES = 64 * MIB

# Memory for the copies that blocking pushes make. Each copy counts as at least `PUSH_COST_BYTES_MIN`.
PUSH_BUFFER_BYTES = 1024 * MIB
PUSH_COST_BYTES_MIN = 2 * KIB
# The keys that a scope's `all_reduce` calls use are freed once they exceed either limit.
COLLECTIVE_KEYS_MAX = 256
COLLECTIVE_BYTES_MAX = 64 * MIB
# What --max-memory sets aside for each process of a server, for each worker's messages there, and for torch.
PROCESS_BYTES = 96 * MIB
TRANSIT_BYTES = 16 * MIB
TORCH_BYTES = 256 * MIB
# A shard copies more values for a client only while less than this is queued for it.
CLIENT_COPY_BYTES = 256 * MIB
# A client lists or looks up this many keys in one request.
CLIENT_REQUEST_KEYS = 500
# Calls that one worker may have unfinished.
CALLS_MAX = 1_000_000

# How often a process looks at its clock while something waits for it. That can add to the next two.
TIMER_S = 0.02
# How long an acknowledgement waits for a batch to take it along.
ACKNOWLEDGE_S = 0.02
# How long a slice stays in shared memory, waiting to be added to another, before it is copied out.
BORROW_S = 0.02
TIMEOUT_S = 1800.0
# The longest time that a user may give. The system's timers overflow at about ten times this.
SECONDS_MAX = 10**9
HEARTBEAT_TIMEOUT_S = 10.0
# A wait logs what it is waiting for after this long, and again at this interval.
WAIT_LOG_S = 30.0
# The first time, while a job is starting.
START_LOG_S = 10.0
# How often the coordinator pings every peer.
TICK_S = 0.2
HEARTBEAT_TIMEOUT_S_MIN = 2 * TICK_S
PROBE_S = 0.5
# A process that has lost both of its control connections counts as dead, unless it dials again by then.
REDIAL_S = 2 * TICK_S
# How long the members of a job with replicas wait for its coordinator to be started again.
RESTART_WAIT_S = 300.0
# How long a persistent store and its members wait for a server that is paused, and has no replica.
PAUSE_WAIT_S = 300.0
SNAPSHOT_EVERY_S = 300.0
# How long an elastic job that could start waits for more workers.
START_WAIT_S = 15.0
# How long an exiting process waits for its peers to notice.
SHUTDOWN_GRACE_S = 2.0
