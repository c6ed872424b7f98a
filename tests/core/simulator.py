"""Drives the real coordinator, shards, relays and workers through an interleaving chosen by a seed.

Each connection is a queue that keeps its order, and at every step one thing happens: a message is delivered,
a machine sends what it has, or a script goes on. A script is a generator that yields the calls it waits for,
or None to let other things happen.
Messages pass through the real encoding only on delivery, so a payload that changes under way is noticed.
"""

import random
from collections import defaultdict, deque

from kvserver.core.coordinator import Coordinator, Phase
from kvserver.core.relay import Relay
from kvserver.core.shard import Shard
from kvserver.core.worker import Worker
from kvserver.errors import KVStoreError
from kvserver.limits import TICK_S
from kvserver.updates import TorchUpdates
from kvserver.wire import control
from kvserver.wire.framing import decode_batch, decode_control, encode_batch, encode_control

COORDINATOR = "coordinator"
_STEPS_MAX = 500_000


class Simulator:
    def __init__(self, seed, hosts, servers=1, deterministic=False):
        """`hosts` names the host of each worker. Servers have hosts of their own."""
        self.random = random.Random(seed)
        self.coordinator = Coordinator(len(hosts), servers)
        self.workers = [
            Worker(control.JoinWorker(rank, host, "simulated", 1.0, deterministic, None))
            for rank, host in enumerate(hosts)
        ]
        self.machines = {f"worker {rank}": worker for rank, worker in enumerate(self.workers)}
        self.outcomes = {}
        """By rank: what its script returned or raised."""
        self.trace = []
        self.steps = 0
        self.frozen = set()
        self._now_s = 0.0
        self._queues = defaultdict(deque)
        self._routes = {}
        self._senders = {}
        self._active = dict.fromkeys(self.machines)
        self._scripts = {}
        self._waits = {}
        self._faults = {}
        # Some machines and connections are far slower than others, which is what brings out races.
        self._speeds = defaultdict(lambda: self.random.choice([1, 10, 100]))
        for number in range(servers):
            self._add_server(
                f"server {number}", Shard(TorchUpdates()), f"server host {number}", coordinates=number == 0
            )

    def at(self, step, fault):
        self._faults[step] = fault

    def kill(self, name):
        self.frozen.add(name)
        self.coordinator.disconnected(name.encode())
        self._active[COORDINATOR] = None

    def run(self, script):
        """Run `script(worker)` on every worker, until the job is over."""
        self._scripts = {rank: _life(worker, script) for rank, worker in enumerate(self.workers)}
        while self.coordinator.phase is not Phase.OVER or self._choices():
            self.steps += 1
            assert self.steps < _STEPS_MAX, (
                f"the job hangs, in {[str(call) for call in self._waits.values()]}"
            )
            self._faults.pop(self.steps, lambda: None)()
            if choices := self._choices():
                self._now_s += self.random.expovariate(1000)
                choice = self.random.choices(choices, [self._speeds[choice] for choice in choices])[0]
                self.trace.append(choice)
                getattr(self, choice[0])(*choice[1:])
            else:
                self.coordinator.tick(TICK_S)
                self._active[COORDINATOR] = None
        return [self.outcomes.get(rank) for rank in range(len(self.workers))]

    def _choices(self):
        choices = [
            ("_deliver", *ends)
            for ends, queue in self._queues.items()
            if queue and ends[1] not in self.frozen
        ]
        choices += [("_drain", name) for name in self._active if name not in self.frozen]
        runnable = [rank for rank in self._scripts if not self._waits.get(rank) or self._waits[rank].done]
        return choices + [("_resume", rank) for rank in runnable if f"worker {rank}" not in self.frozen]

    def _add_server(self, name, machine, host, coordinates=False):
        self.machines[name] = machine
        hello = control.JoinServer(
            host, "simulated", name, b"secret", coordinates, "", isinstance(machine, Relay)
        )
        self._queues[name, COORDINATOR, "control"].append(hello)

    def _resume(self, rank):
        script, call = self._scripts[rank], self._waits.pop(rank, None)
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
            upward = machine.drain(self._now_s)
            machine.drain_changes()
        else:
            for sender, batch in machine.drain(self._now_s):
                self._queues[name, self._senders[sender], "down"].append(batch)
        if isinstance(machine, Relay) and name in self._routes:
            upward = machine.drain_upstream(self._now_s)
        for link, batch in upward:
            self._queues[name, self._routes[name][link], "up"].append(batch)
        if isinstance(machine, Worker | Relay):
            self._queues[name, COORDINATOR, "control"].extend(machine.drain_control())

    def _deliver(self, source, name, plane):
        message = self._queues[source, name, plane].popleft()
        self._active[name] = None
        if plane == "control":
            self._deliver_control(source, name, decode_control(encode_control(message)))
            return
        frames = []
        header = encode_batch(message, lambda payload: frames.append(bytes(payload)) or len(frames) - 1)
        batch, machine = decode_batch(header, lambda place, _: frames[place]), self.machines[name]
        if plane == "up":
            sender = next(sender for sender, other in self._senders.items() if other == source)
            machine.receive(sender, batch, self._now_s)
        else:
            receive = machine.receive_upstream if isinstance(machine, Relay) else machine.receive
            receive(self._routes[name].index(source), batch, self._now_s)

    def _deliver_control(self, source, name, message):
        if name == COORDINATOR:
            self.coordinator.receive(source.encode(), message)
            return
        machine, answer = self.machines[name], None
        if isinstance(message, control.Start):
            self._routes[name] = [route.address for route in message.routes]
            self._senders[message.rank] = name
        if isinstance(message, control.Ping):
            answer = message
        elif isinstance(message, control.Summon):
            host = self.coordinator.members.workers[self.workers.index(machine)].hello.host
            self._add_server(f"relay on {host}", Relay(TorchUpdates()), host)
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


def _life(worker, script):
    """What the client's engine does around a script."""
    try:
        yield worker.joining
        result = yield from script(worker)
        yield from list(worker.calls)
        worker.leave()
    except KVStoreError as error:
        worker.fail(error)
        return error
    return result
