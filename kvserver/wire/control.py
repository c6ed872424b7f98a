"""Messages between the coordinator and its peers: workers, clients, servers and `kvserver status`.

Those about keys and published models are in `keys`, and others in `replicas` and `persistence`.

peer                                   coordinator
JobSettings                     ->     JobSettings, first on every connection
JoinWorker, JoinServer          ->     Pending, until all have joined
Confirmed                       <-     Confirm, wherever others must wait until this peer has had a message
                                <-     Serve to the servers, and then Start to the workers
                                <-     AdmitClient to the servers, and then Start to the client
Gather                          ->     Gathered, once every worker has sent its own
Step, Resume                    ->     Roster, Resumed, at an elastic job's step boundaries
                                <-     Admit to the servers, before Resumed
AnnounceSync                    ->     SyncAnnounced, to all workers
SyncBarrier                     ->     SyncBarrierDone, once all have sent it, or if the worker is needed
                                <-     BoundaryWanted, to workers that announce syncs, if the members change
AskMissing                      ->     Missing
Report                          <-     Probe, twice a second
AskClock                        ->     Clock, for peers that write a timeline
Leave                           ->     Stop to it, Left to the servers and its host; after the last, Stop
Fail                            <->    Fail, with the first cause it heard of, to all
ClosedRounds                    <-     EndJob, to persistent servers in place of Stop, and then Serve
Stop, from a persistent server  ->     Stop to all servers, after a last snapshot
"""

from enum import IntEnum
from typing import Any, NamedTuple

from kvserver import errors
from kvserver.errors import KVStoreError
from kvserver.limits import ERROR_CHARS_MAX
from kvserver.wire.keys import KeyMessage, Layout, Scope
from kvserver.wire.persistence import PersistenceMessage
from kvserver.wire.replicas import ReplicaMessage, Route


class Role(IntEnum):
    WORKER = 0
    CLIENT = 1
    """It takes part in no round, and comes and goes at any time."""
    READER = 2
    """A client with the read-only token."""
    SNAPSHOTS = 3
    """The writer: the client that loads and writes a persistent store's data directory."""


class JoinWorker(NamedTuple):
    rank: int | None
    host: str
    """Equal for processes that share a kernel and a network namespace."""
    label: str
    """Host name and process id, for messages."""
    heartbeat_timeout_s: float
    deterministic: bool
    expected_workers: int | None
    """The world size that the worker's launcher gives, if it has one."""
    sums_on_host: bool = True
    asynchronous: bool = False
    max_staleness: int | None = None
    role: Role = Role.WORKER
    job_id: tuple[str, ...] = ()
    """Which job it belongs to, as far as it knows. A worker that knows less of that has fewer parts."""
    chose_job_id: bool = False
    """That is `KV_JOB_ID`, and not just the id of its launch."""
    mailbox: str = ""
    """The Unix socket at which the other workers of its host offer shared memory."""
    secret: bytes = b""
    """They derive their tickets for that from it."""


class JoinServer(NamedTuple):
    host: str
    label: str
    address: str
    """Where workers send data. A wildcard stands for the host at which they reach the coordinator."""
    secret: bytes
    """The coordinator derives the workers' tickets for this server from it."""
    coordinates: bool
    mailbox: str = ""
    """The Unix socket at which processes on its host offer shared memory."""
    updater: str = ""
    memory_bytes_max: int | None = None
    """For all shards of the server together."""
    group: str = ""
    """Equal for the processes of a server that has several."""
    shard: int = 0
    shards: int = 1
    free_bytes: int | None = None
    """How much more memory its machine or container can give."""
    container: int = 0
    """Differs between those containers of a host that have a limit on their memory."""


class Pending(NamedTuple):
    text: str


class Neighbour(NamedTuple):
    """One of the workers of a host that sum their pushes. The last two fields are from its `JoinWorker`."""

    number: int
    mailbox: str
    secret: bytes


class ClosedRange(NamedTuple):
    segment: int
    lo: int
    hi: int
    round: int


class Serve(NamedTuple):
    """Begins a job. Until then, and between jobs, a server has one without workers."""

    number: int
    """A server's first shard has the server's index. Other shards follow, as they come."""
    workers: int
    near: tuple[int, ...]
    """The senders on the server's own host."""
    deterministic: bool
    asynchronous: bool
    max_staleness: int | None
    elastic: bool = False
    ring_bytes: int = 0
    server: int = 0
    """The index of the server that this is a shard of."""
    job: int = 0
    persistent: bool = False
    undo: tuple[ClosedRange, ...] = ()
    """The pieces of keys that the last job left in mid-round, each with the round to go back to."""
    replicated: bool = False
    admitted: tuple[int, ...] = ()
    """The workers that have entered since the start."""
    left: tuple[int, ...] = ()


class Confirm(NamedTuple):
    serial: int


class Confirmed(NamedTuple):
    """The peer has handled all that came before the `Confirm` with this serial."""

    serial: int


class Start(NamedTuple):
    rank: int
    """The permanent number that servers know this sender by. Late joiners follow the last rank."""
    local_rank: int
    workers: int
    routes: tuple[Route, ...]
    neighbours: tuple[Neighbour, ...]
    """The workers with which it sums its pushes, itself included. Empty if it sends its own."""
    updater: bool
    """The servers have a user's updater function for the keys outside any scope."""
    elastic: bool = False
    late: bool = False
    """The job is already running. This worker takes part only once it is admitted at a step boundary."""
    link_load_ratio: float = 0.0
    """The busiest link's traffic, divided by the least that more servers could make it. 0 on one host."""
    persistent: bool = False
    job: int = 0
    resends: bool = False
    """As in `Placement`."""
    replicated: bool = False
    """The coordinator may be started again, and will then need this worker's last answers."""
    durable: bool = False
    """The store has a data directory, so the last worker to leave is answered once the keys are saved."""


class AdmitClient(NamedTuple):
    number: int
    role: Role


class EndJob(NamedTuple):
    """It may be repeated, and has to be if a primary changes before all shards have answered."""

    serial: int = 0


class ClosedRounds(NamedTuple):
    """Of the segments that the sender is the primary of. Their replicas have closed the same."""

    ranges: tuple[ClosedRange, ...]
    serial: int = 0
    written: tuple[int, ...] = ()
    """The segments that the job has changed outside its rounds."""


class Gather(NamedTuple):
    """Each worker's k-th gather on a channel belongs to the same collective call."""

    id: int
    scope: Scope
    channel: str
    signature: str
    """Must be the same on all workers."""
    payload: bytes
    drop_after_s: float | None = None
    """In an elastic job: how long the other workers have to send theirs before they are dropped."""


class Gathered(NamedTuple):
    id: int
    senders: tuple[int, ...]
    payloads: tuple[bytes, ...]
    ids: tuple[int, ...] = ()
    """Of each sender's request. By them a new coordinator finds who has not had this answer."""


class Step(NamedTuple):
    """The worker is at a step boundary or, if it is a newcomer, waits for one."""

    id: int


class Roster(NamedTuple):
    id: int
    rank: int
    local_rank: int
    generation: int
    members: tuple[int, ...]
    """By rank, the number that each worker got in its `Start`."""
    has_newcomers: bool = False
    change_text: str = ""
    ids: tuple[int, ...] = ()
    neighbours: tuple[Neighbour, ...] = ()
    """As in `Start`. With newcomers, they count from `Resumed` on."""


class KeyState(NamedTuple):
    scope: Scope
    layout: Layout
    round: int


class Resume(NamedTuple):
    """All of the worker's rounds have finished. `keys` gives each key's layout and round."""

    id: int
    keys: tuple[KeyState, ...]


class Admit(NamedTuple):
    newcomers: tuple[int, ...]
    near: tuple[int, ...] = ()
    ring_bytes: int = 0


class Resumed(NamedTuple):
    id: int
    newcomers: tuple[int, ...]
    keys: tuple[KeyState, ...]
    senders: tuple[int, ...] = ()
    ids: tuple[int, ...] = ()


class AnnounceSync(NamedTuple):
    """The worker has begun this sync of a scope. Workers that run at different speeds follow the fastest."""

    scope: Scope
    number: int


class SyncAnnounced(NamedTuple):
    scope: Scope
    number: int


class SyncBarrier(NamedTuple):
    """The worker has done `reached` syncs, and waits for the others."""

    id: int
    scope: Scope
    reached: int
    required: bool
    """If not, it comes only for a step boundary, and gives way to any other call that waits for it."""


class SyncBarrierDone(NamedTuple):
    id: int
    everyone: bool
    """If not, there is a sync to do, or the worker has to give way."""
    all_required: bool = False
    senders: tuple[int, ...] = ()
    ids: tuple[int, ...] = ()


class BoundaryWanted(NamedTuple):
    pass


class Refused(NamedTuple):
    """One request failed and changed nothing. The job goes on."""

    id: int
    kind: str
    text: str


class AskMissing(NamedTuple):
    """Asks which ranks a request is waiting for. It can be sent to the coordinator or to a server."""

    id: int


class Missing(NamedTuple):
    id: int
    ranks: tuple[int, ...]


class Probe(NamedTuple):
    """Asks for a `Report`. To a server's first shard, which serves metrics, it gives the others' traffic."""

    sent_bytes: int = 0
    received_bytes: int = 0


class Report(NamedTuple):
    idle: bool
    """The peer is idle: all that it sent is acknowledged, and only a message can make it send more."""
    activity: int
    """Grows whenever the peer does anything."""
    waiting: str
    sent_bytes: int
    received_bytes: int
    saved_bytes: int = 0
    """How much of those two packing has kept off the network."""
    now_s: float = 0.0
    """By the peer's own clock."""
    memory_bytes: int = 0
    step: int = 0
    round: int = 0
    """The highest round that a worker has pushed."""
    waited_s: float = 0.0
    awaited: tuple[int, ...] = ()
    """From a server or a share: the workers that others are waiting for, after doing their own part."""
    stopping: bool = False
    """From a worker: it has been told to save and stop."""
    leaving: bool = False
    """From a worker: it leaves once its last rounds have closed."""
    free_bytes: int | None = None
    """From a server: as in `JoinServer`."""


class Leave(NamedTuple):
    pass


class Left(NamedTuple):
    rank: int
    cause: str = ""
    """From a shard that has dropped a client."""


class Stop(NamedTuple):
    pass


_ERRORS = {name: kind for name, kind in vars(errors).items() if isinstance(kind, type)}


class Fail(NamedTuple):
    """An error as plain data. As a message it ends the job or, before the start, one attempt to join."""

    kind: str
    text: str

    @classmethod
    def of(cls, error: BaseException) -> "Fail":
        """An internal subclass becomes its public base, and any other exception a `KVStoreError`."""
        kind = next((base for base in type(error).__mro__ if base in _ERRORS.values()), None)
        name = "MemoryError" if isinstance(error, MemoryError) else type(error).__name__  # Not NumPy's own.
        text = str(error) if kind else f"{name}: {error}"
        # A path or a message from elsewhere may hold surrogates, which UTF-8 refuses.
        text = text[:ERROR_CHARS_MAX].encode(errors="backslashreplace").decode()
        return cls((kind or KVStoreError).__name__, text)

    def error(self) -> KVStoreError:
        """Build a new exception. A reused one would keep its traceback's frames, and their tensors, alive."""
        error: KVStoreError = _ERRORS.get(self.kind, KVStoreError)(self.text)
        return error


class Ping(NamedTuple):
    """A heartbeat on a peer's lifeline connection. libzmq echoes it without running Python code."""


class JobSettings(NamedTuple):
    """From a peer, the settings that it requires. From the coordinator, the job's settings."""

    encrypted: bool
    workers_max: int = 0
    resumes: bool = False
    """From a peer: it has talked to a coordinator here before. From the coordinator: it knows the peer."""
    instance: bytes = b""
    """Differs each time that a coordinator is started."""
    restart_wait_s: float = 0.0
    """How long members wait for a lost coordinator to be started again. 0 in a job without replicas."""
    running: bool = False
    """A server that joins now is a late one."""
    data_address: str = ""
    """Server 0's, as in `JoinServer`. While that answers, the coordinator is alive."""
    pause_wait_s: float = 0.0
    """How long members wait for a coordinator that is paused. 0 unless the store is persistent."""


class HangUp(NamedTuple):
    """The peer is closing its connections, and will not make them again."""


class AskClock(NamedTuple):
    asked_s: float


class Clock(NamedTuple):
    asked_s: float
    now_s: float
    began_s: float
    """When the coordinator started, on the clock of `now_s`. `began_unix_us` is the same in Unix time."""
    began_unix_us: int


class AskStatus(NamedTuple):
    watching: bool = False
    """The peer also wants a `Status` when the job ends."""


class Status(NamedTuple):
    job: dict[str, Any]


_Connection = JobSettings | Ping | Confirm | Confirmed | HangUp
_Joining = JoinWorker | JoinServer | Pending | Serve | Start | AdmitClient
_Leaving = Leave | Left | Stop | Fail | EndJob | ClosedRounds
_Calls = Gather | Gathered | Refused | AskMissing | Missing
_Steps = Step | Roster | Resume | Admit | Resumed | BoundaryWanted
_Syncs = AnnounceSync | SyncAnnounced | SyncBarrier | SyncBarrierDone
_Status = Probe | Report | AskStatus | Status | AskClock | Clock
Control = (
    _Connection
    | _Joining
    | _Leaving
    | _Calls
    | _Steps
    | _Syncs
    | _Status
    | KeyMessage
    | ReplicaMessage
    | PersistenceMessage
)
