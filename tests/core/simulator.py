"""Drives the real coordinator, shards and workers through an interleaving chosen by a seed.

Each connection is a queue that keeps its order, and at every step one thing happens: a message is delivered,
a machine sends what it has, or a script goes on. A script is a generator that yields the calls it waits for,
or None to let other things happen.
Messages pass through the real encoding only on delivery, so a payload that changes under way is noticed.
"""

import random
from collections import defaultdict, deque

from kvserver.core.control.coordinator import Coordinator
from kvserver.core.control.job.workers import Elasticity
from kvserver.core.control.phases import StorePhase
from kvserver.core.shard.shard import Shard
from kvserver.core.worker.host.sums import Dial
from kvserver.core.worker.owners import End
from kvserver.core.worker.replies import Reply
from kvserver.core.worker.worker import Worker
from kvserver.errors import KVStoreError, Timeout
from kvserver.limits import (
    CHUNK_VALUES,
    FIRST_SHARD,
    MESSAGE_BYTES_MAX,
    TICK_S,
    TIMER_S,
    WINDOW_BYTES_MAX,
)
from kvserver.updates import TorchUpdates
from kvserver.wire import control
from kvserver.wire.data import Push
from kvserver.wire.framing import decode_batch, decode_control, encode_batch, encode_control
from kvserver.wire.replicas import Placement

COORDINATOR = "coordinator"
_STEPS_MAX = 500_000
_PATIENCE_TICKS = 100


class Simulator:
    def __init__(self, seed, hosts, servers=1, deterministic=False, elastic=None, persistent=False, **mode):
        """`hosts` names the host of each worker. Servers have hosts of their own. `elastic` is (MIN, MAX)."""
        self.random = random.Random(seed)
        elasticity = elastic and Elasticity(elastic[0], start_wait_s=TICK_S)
        self._size = elastic[1] if elastic else len(hosts) or None, servers
        self._options = {"elasticity": elasticity, "persistent": persistent}
        self.coordinator = self._new_coordinator()
        self._mode = mode
        self.workers = []
        self.machines = {}
        self.outcomes = {}
        """By place in `workers`: what its script returned or raised."""
        self.trace = []
        self.steps = 0
        self.frozen = set()
        self._now_s = 0.0
        self._queues = self._new_queues()
        self._routes = defaultdict(dict)
        """For each machine, the names of its peers by their numbers."""
        self._senders = {}
        """By job and sender number. Shards and clients outlast jobs, so theirs is job 0."""
        self._identities = {}
        self._neighbours = {}
        """For a worker's end of a connection within its host: the name of the worker at the other end."""
        self._active = {}
        self._timers = {}
        self._deterministic = deterministic
        self._script = None
        self._ticks = 0
        self._scripts = {}
        self._waits = {}
        self._faults = defaultdict(list)
        # Some machines and connections are far slower than others, which is what brings out races.
        self._speeds = defaultdict(lambda: self.random.choice([1, 10, 100]))
        for host in hosts:
            self.join(host)
        for number in range(servers):
            self._add_server(
                f"server {number}", Shard(TorchUpdates()), f"server host {number}", coordinates=number == 0
            )

    def _new_coordinator(self):
        return Coordinator(*self._size, **self._options)

    def _new_queues(self):
        return defaultdict(deque)

    def at(self, step, fault):
        self._faults[step].append(fault)

    def join(self, host):
        hello = control.JoinWorker(
            len(self.workers), host, "simulated", 1.0, self._deterministic, None, **self._mode
        )
        self.add(hello)

    def add(self, hello):
        rank = len(self.workers)
        worker = Worker(hello._replace(mailbox=f"worker {rank}"), TorchUpdates())
        self.workers.append(worker)
        self.machines[f"worker {rank}"] = worker
        self._scripts[rank] = _life(worker, lambda worker: self._script(worker))
        self._active[f"worker {rank}"] = None

    def is_pushing(self, name):
        """Whether part of a push of this worker has yet to arrive."""
        batches = (
            batch for ends, queue in self._queues.items() if ends[0::2] == (name, "up") for batch in queue
        )
        return any(isinstance(entry, Push) and entry.round for batch in batches for entry in batch.entries)

    def kill(self, name):
        """Some of what it has sent is lost with it, and the rest may arrive after the news of its death."""
        self.frozen.add(name)
        for (source, _, plane), queue in self._queues.items():
            for _ in range(self.random.randint(0, len(queue)) if source == name else 0):
                queue.pop()
            if source == name and plane == "control":
                queue.clear()
        for own, end in list(self._neighbours):
            if own == name:
                self._send_on_host(name, [(end, None)])
        self._notice_death(name)

    def _notice_death(self, name):
        self.coordinator.disconnected(name.encode())
        self._active[COORDINATOR] = None

    def run(self, script, until=None):
        """Run `script(worker)` on every worker, until the job is over."""
        self._script = script
        while not (until or self._is_over)():
            self.steps += 1
            assert self.steps < _STEPS_MAX, (
                f"the job hangs, in {[str(call) for call in self._waits.values()]}"
            )
            for fault in self._faults.pop(self.steps, ()):
                fault()
            if choices := self._choices():
                self._now_s += self.random.expovariate(1000)
                choice = self.random.choices(choices, [self._speeds[choice] for choice in choices])[0]
                self.trace.append(choice)
                getattr(self, choice[0])(*choice[1:])
            else:
                self._tick()
        return [self.outcomes.get(rank) for rank in range(len(self.workers))]

    def _is_over(self):
        phase = self.coordinator.phase
        if phase not in (StorePhase.OVER, StorePhase.FORMING) or self._choices():
            return False
        waiting = [rank for rank in self._scripts if f"worker {rank}" not in self.frozen]
        # A worker that comes when the servers have gone finds nobody to connect to.
        assert phase is StorePhase.FORMING or not any(self.workers[rank].start for rank in waiting), (
            "a call hangs"
        )
        return phase is StorePhase.OVER or not waiting

    def _tick(self):
        """Time passes when nothing else can happen. Only a wait for more workers may end in `Timeout`."""
        self.coordinator.tick(TICK_S)
        self._active[COORDINATOR] = None
        self._ticks += 1
        if self._ticks % _PATIENCE_TICKS:
            return
        assert self.coordinator.waiting_for, (
            f"the job hangs, in {[str(call) for call in self._waits.values()]}"
        )
        for rank in self._scripts:
            self.workers[rank].fail(Timeout(f"waited for {self.coordinator.waiting_for}"))
            self._active[f"worker {rank}"] = None

    def _choices(self):
        choices = [
            ("_deliver", *ends)
            for ends, queue in self._queues.items()
            if queue and ends[1] not in self.frozen
        ]
        choices += [("_drain", name) for name in self._active if name not in self.frozen]
        runnable = [rank for rank in self._scripts if not self._waits.get(rank) or self._waits[rank].done]
        choices += [("_resume", rank) for rank in runnable if f"worker {rank}" not in self.frozen]
        timers = [name for name in self._timers if name not in self.frozen]
        due = [name for name in timers if self._timers[name] <= self._now_s or not choices]
        return choices + [("_fire_timer", name) for name in due]

    def _fire_timer(self, name):
        self._now_s = max(self._now_s, self._timers.pop(name))
        self._active[name] = None

    def _add_server(self, name, machine, host, coordinates=False):
        self.machines[name] = machine
        hello = control.JoinServer(host, "simulated", name, b"secret", coordinates)
        self._queues[name, COORDINATOR, "control"].append(hello)

    def _resume(self, rank):
        script, call = self._scripts[rank], self._waits.pop(rank, None)
        if call and call.failed:
            self.workers[rank].calls.pop(call, None)  # As the engine does, so that it is raised only once.
        try:
            self._waits[rank] = script.throw(call.error) if call and call.failed else next(script)
        except StopIteration as stop:
            self.outcomes[rank] = stop.value
            del self._scripts[rank]
        self._active[f"worker {rank}"] = None

    def _drain(self, name):
        del self._active[name]
        if name == COORDINATOR:
            for peer, message in self.coordinator.drain():
                self._queues[COORDINATOR, peer.decode(), "control"].append(message)
            return
        machine, upward = self.machines[name], []
        if isinstance(machine, Worker):
            upward = machine.schedule(self._now_s)
            machine.load()
            machine.drain_changes()
            to_owners = [item for item in upward if isinstance(item[0], End)]
            upward = [item for item in upward if not isinstance(item[0], End)]
            self._send_on_host(name, machine.host.drain_connections() + to_owners)
            self._send_on_host(name, machine.sum_on_host(self._now_s))
            if machine.has_sums_to_send:
                self._active[name] = None
            for share in machine.host.shares.values():
                _check_memory(share.shard, len(self.workers))
        else:
            for sender, batch in machine.drain(self._now_s):
                # An elastic job's server lends no memory to its sockets.
                sent = _through_the_wire(batch) if self._options["elasticity"] else batch
                job = 0 if sender >= FIRST_SHARD else machine._job.job
                self._queues[name, self._senders[job, sender], "down"].append(sent)
            _check_memory(machine, len(self.workers))
            upward = machine.drain_to_primaries(self._now_s)
        for link, batch in upward:
            self._queues[name, self._routes[name][link], "up"].append(batch)
        if name not in self._timers and machine.waits_on_time:
            self._timers[name] = self._now_s + TIMER_S
        if messages := machine.drain_control():
            self._queues[name, COORDINATOR, "control"].extend(messages)

    def _send_on_host(self, name, outgoing):
        """Each connection is a plane of its own, and None stands for hanging up."""
        for end, item in outgoing:
            if isinstance(item, Dial):
                for serves in (False, True):
                    self._neighbours[name, end._replace(serves=serves)] = item.neighbour.mailbox
            elif other := self._neighbours.get((name, end)):
                their_end = End(end.generation, self._identities[name][1], not end.serves)
                # A ring has a copy of each payload, but a worker's own share has none.
                queue = self._queues[name, other, their_end]
                queue.append(_through_the_wire(item) if item and other != name else item)
                if item is None:
                    del self._neighbours[name, end]

    def _deliver_on_host(self, worker, end, batch):
        if batch is None:
            worker.host.hung_up(end)
        elif end.serves:
            worker.host.receive(end, _through_the_wire(batch), self._now_s)
        else:
            replies = [Reply(end, _through_the_wire(batch), self._now_s)]
            worker.write(replies)
            worker.record_replies(replies)

    def _deliver(self, source, name, plane):
        message = self._queues[source, name, plane].popleft()
        self._active[name] = None
        if plane == "control":
            self._deliver_control(source, name, decode_control(encode_control(message)))
            return
        if isinstance(plane, End):
            self._deliver_on_host(self.machines[name], plane, message)
            return
        batch, machine = _through_the_wire(message), self.machines[name]
        if plane == "up":
            job, sender = self._identities[source]
            if not job or not self._has_ended(machine, job):
                machine.receive(sender, batch, self._now_s)
            return
        number = next(number for number, other in self._routes[name].items() if other == source)
        if isinstance(machine, Shard):
            machine.receive_changes(number, batch, self._now_s)
        else:
            replies = [Reply(number, batch, self._now_s)]
            machine.write(replies)
            machine.record_replies(replies)

    def _has_ended(self, shard, job):
        """Whether its port has closed the connections of that job's workers, or does not take them yet."""
        return shard._job is None or shard._job.job != job or (not shard.links and shard._job.persistent)

    def _name_sender(self, name, job, number):
        self._senders[job, number], self._identities[name] = name, (job, number)

    def _deliver_control(self, source, name, message):
        if name == COORDINATOR:
            self.coordinator.receive(source.encode(), message)
            return
        machine, answer = self.machines[name], None
        if isinstance(message, control.Start | Placement):
            self._routes[name] |= {route.number: route.address for route in message.routes}
        if isinstance(message, control.Start):
            self._name_sender(name, message.job, message.rank)
        elif isinstance(message, control.Serve) and isinstance(machine, Shard):
            self._name_sender(name, 0, FIRST_SHARD + message.number)
        if isinstance(message, control.Ping):
            answer = message
        elif isinstance(machine, Worker) and isinstance(message, control.Probe):
            call = self._waits.get(self.workers.index(machine))
            waits = [call] if call and not call.done else []
            machine.report(waits, bool(waits))
        elif isinstance(machine, Worker):
            machine.receive_control(message)
        elif not isinstance(message, control.Stop | control.Fail):
            answer = machine.receive_control(message)
        if answer is not None:
            self._queues[name, COORDINATOR, "control"].append(answer)


def _through_the_wire(batch):
    frames = []
    header = encode_batch(batch, lambda payload: frames.append(bytes(payload)) or len(frames) - 1)
    return decode_batch(header, lambda place, _: frames[place])


def _check_memory(shard, workers):
    """A server keeps at most one round of each range, and nothing for a worker that it has dropped."""
    for link in shard.links.values():
        assert link.window.inflight_bytes <= WINDOW_BYTES_MAX + MESSAGE_BYTES_MAX, "unbounded: a window"
    if shard._job and shard._job.elastic:
        assert not any(shard._gone >> sender & 1 for sender in shard._readers), "unbounded: the dropped"
    for rounds in filter(None, (segment.rounds for segment in shard.segments.values())):
        states = list(rounds.slices)
        assert len(states) <= rounds.contents.stored.size // CHUNK_VALUES + 16, "unbounded: ranges"
        for state in states:
            late = not rounds.stable  # Late pushes share one more term.
            assert max(len(state.summands), len(state.weights) - late) <= workers, "unbounded: terms"
            assert len(state.readers) <= 2 * workers, "unbounded: readers"


def _life(worker, script):
    """What the client's engine does around a script."""
    try:
        yield worker.joining
        result = yield from script(worker)
        yield from list(worker.calls)
        yield worker.leave()
    except KVStoreError as error:
        worker.fail(error)
        return error
    return result
