"""The simulator, with servers that die, freeze, join and leave, and a coordinator that is started again."""

import itertools

from kvserver.core.control.coordinator import Coordinator
from kvserver.core.control.phases import JobPhase, StorePhase
from kvserver.core.shard.shard import Shard
from kvserver.core.worker.worker import Worker
from kvserver.errors import ServerLost
from kvserver.updates import TorchUpdates
from kvserver.wire import control
from tests.core.breaking import BreakingSimulator
from tests.core.simulator import COORDINATOR, Simulator

FAULTS = (
    "kill",
    "kill",
    "freeze",
    "join",
    "join",
    "leave",
    "kill coordinator",
    "freeze coordinator",
    "probe",
)


class FailingServers(Simulator):
    """A careful one strikes only where the job must survive. After any other, it may end in `ServerLost`."""

    def __init__(self, seed, hosts, servers, replicas=2, careful=True, **options):
        self._replicas, self._careful = replicas, careful
        self._names = (f"server {number}" for number in itertools.count(servers))
        self._dead, self._struck, self._leaving = set(), set(), set()
        self._first = "server 0"
        self._away = set()
        """The members that have yet to connect to a new coordinator."""
        self._is_down = self._can_lose_first = False
        self._disks = {}
        """By machine, the fence that its last coordinator has left there."""
        self.first_machine = "server host 0"
        self.strikes = []
        super().__init__(seed, hosts, servers, **options)

    def plan(self, faults, span):
        """Strike with each of them, in that order, about `span` steps apart."""
        if faults:
            self.at(self.steps + self.random.randint(1, span), lambda: self._try(faults, span))

    def _try(self, faults, span):
        if self._strike(faults[0]):
            self.strikes.append(faults[0])
            self.plan(faults[1:], span)
        else:
            faults = faults if self.random.random() < 0.95 else [*faults[1:], "probe"]
            self.at(self.steps + self.random.randint(1, 20), lambda: self._try(faults, span))

    def _new_coordinator(self):
        began_ns, fence = getattr(self, "steps", 0) * 10**9, self._disks.get(self.first_machine)
        return Coordinator(
            *self._size, **self._options, replicas=self._replicas, began_ns=began_ns, fence=fence
        )

    def _is_at_work(self):
        coordinator = self.coordinator
        is_running = coordinator.job is not None and coordinator.job.phase is JobPhase.RUNNING
        return coordinator.phase is StorePhase.SERVING and (is_running or self._options["persistent"])

    def _strike(self, fault):
        coordinator = self.coordinator
        if COORDINATOR in self.frozen or not self._is_at_work():
            return False
        if not (self._options["persistent"] or all(map(self._is_in, self._members()))):
            return False
        shards = coordinator.store.servers.numbered
        if fault == "probe":
            coordinator._probes.begin()
            self._active[COORDINATOR] = None
            return True
        if fault == "freeze coordinator":
            self.frozen |= {COORDINATOR, self._first}
            self.at(self.steps + self.random.randint(1, 300), self._wake_coordinator)
            return True
        if fault == "join":
            name = next(self._names)
            self._add_server(name, Shard(TorchUpdates()), self.random.choice([name, "server host 0", "a"]))
            return True
        first = fault == "kill coordinator" or (
            fault == "leave" and self._replicas > 1 and self.random.random() < 0.2
        )
        victims = [
            one
            for one in shards
            if one.hello.coordinates == first and one.hello.address not in self._struck | self._leaving
        ]
        if not victims or (fault == "kill coordinator" and self._replicas == 1):
            return False
        victim = self.random.choice(victims)
        name = victim.hello.address
        if self._careful and not self._is_safe(fault, victim, shards):
            return False
        if fault == "leave":
            self._leaving.add(name)
            self.machines[name].tell_coordinator(control.Leave())
            self._active[name] = None
            return True
        self._struck.add(name)
        if fault == "freeze":
            self.frozen.add(name)
            self.at(self.steps + self.random.randint(1, 600), lambda: self._wake(name))
        elif first:
            self._lose_coordinator()
        else:
            self.kill(name)
        return True

    def _is_safe(self, fault, victim, shards):
        names = {one.hello.address for one in shards}
        if names & self._struck or len(names - self._leaving) < 2:
            return False
        # Without keys nothing proves that a second server which is missing has not gone on by itself.
        store = self.coordinator.store
        if not (store.replica_sets or (store.is_committed and any(one.hello.coordinates for one in shards))):
            return False
        if fault == "leave":
            return self._replicas == 1 or len(names - self._leaving) > 2
        return (
            self.coordinator.store.can_spare(victim) and not self._leaving & names and self._is_logged(victim)
        )

    def _is_logged(self, victim):
        """A new coordinator knows only what the other servers have heard."""
        return self._can_lose_first if victim.hello.coordinates else self._replicas > 1

    def _members(self):
        return [one.peer.decode() for one in self.coordinator.store.members.values() if not one.late]

    def _is_in(self, name):
        machine = self.machines[name]
        return name in self.frozen or not isinstance(machine, Worker) or name in self._routes

    def _wake(self, name):
        if name not in self._dead:
            self.frozen.discard(name)

    def kill(self, name):
        self._dead.add(name)
        super().kill(name)

    def _notice_death(self, name):
        """A ping finds it gone: at the next tick, or while other things still happen."""
        self.at(self.steps + self.random.randint(1, 60), lambda: self._ping_fails(name))

    def _ping_fails(self, name):
        if not self._is_down:
            super()._notice_death(name)

    # The coordinator

    def _wake_coordinator(self):
        if not self._is_down:
            self.frozen.discard(COORDINATOR)
            self._wake(self._first)

    def _lose_coordinator(self):
        self._is_down, self._can_lose_first = True, False
        self._dead.add(self._first)
        self._struck.add(self._first)
        Simulator.kill(self, self._first)
        self.frozen.add(COORDINATOR)
        for (source, _, _), queue in self._queues.items():
            for _ in range(self.random.randint(0, len(queue)) if source == COORDINATOR else 0):
                queue.pop()
        self._away = {name for name in self.machines if name not in self._dead}
        self.at(self.steps + self.random.randint(1, 80), self._start_coordinator)

    def _start_coordinator(self):
        if not self._is_down:
            return
        self._is_down, self.coordinator, self._first = False, self._new_coordinator(), next(self._names)
        self.frozen.discard(COORDINATOR)
        for name in self._dead | self._away:
            self._queues[name, COORDINATOR, "control"].clear()
        self._add_server(self._first, Shard(TorchUpdates()), self.first_machine, coordinates=True)

    def _rejoin(self, name):
        self._away.remove(name)
        machine, queue = self.machines[name], self._queues[name, COORDINATOR, "control"]
        queue.clear()
        if machine.can_rejoin if isinstance(machine, Worker) else machine.backup.can_rejoin:
            queue.extend(machine.rejoin())
        else:
            self._exit(name, ServerLost("the coordinator was lost before this process had joined"))

    def _exit(self, name, error):
        if isinstance(machine := self.machines[name], Worker):
            machine.disconnect(error)
            self._active[name] = None
        else:
            self.frozen.add(name)
        self._dead.add(name)

    def _choices(self):
        choices = [
            one for one in super()._choices() if not (one[2:3] == (COORDINATOR,) and one[1] in self._away)
        ]
        if self._is_down:
            return choices
        waiting = (name for name in sorted(self._away) if name not in self.frozen)
        return choices + [
            ("_rejoin", name) for name in waiting if not self._queues[COORDINATOR, name, "control"]
        ]

    def _drain(self, name):
        if name != COORDINATOR:
            super()._drain(name)
            return
        del self._active[name]
        for peer, message in self.coordinator.drain():
            if (target := peer.decode()) in self._dead and isinstance(message, control.Ping):
                super()._notice_death(target)
            elif target not in self._away:
                self._queues[COORDINATOR, target, "control"].append(message)
        self._disks[self.first_machine] = self.coordinator.succession.fence
        self._note_state()

    def _note_state(self):
        store = self.coordinator.store
        if self.coordinator._has_retired:
            self._is_down, self._away = True, set(self.machines) - self._dead - {self._first}
            self._dead.add(self._first)
            self.frozen |= {COORDINATOR, self._first}
            self.at(self.steps + self.random.randint(1, 80), self._start_coordinator)
        elif self._is_at_work():
            own = [one for one in store.servers.numbered if one.hello.coordinates]
            can_lose = bool(own) and len(store.servers.numbered) > 1 and store.can_spare(own[0])
            if store.is_committed or not can_lose:
                self._can_lose_first = can_lose

    def _deliver_control(self, source, name, message):
        super()._deliver_control(source, name, message)
        if isinstance(message, control.Stop | control.Fail) and name != COORDINATOR:
            self._exit(name, None)

    def _tick(self):
        if self._is_down:
            self._start_coordinator()
        elif COORDINATOR in self.frozen:
            self._wake_coordinator()
        else:
            super()._tick()

    def _resume(self, rank):
        self._ticks = 0
        super()._resume(rank)

    def _is_over(self):
        is_away = COORDINATOR in self.frozen or self.coordinator.phase is StorePhase.RECOVERING
        return not is_away and super()._is_over()


class FailingServersAndConnections(BreakingSimulator, FailingServers):
    def _is_connected(self, *names):
        return self._dead.isdisjoint(names) and not (COORDINATOR in names and self._away & set(names))

    def _rejoin(self, name):
        """A new coordinator numbers its messages from the start."""
        self._queues.pop((name, COORDINATOR, "control"), None)
        self._queues.pop((COORDINATOR, name, "control"), None)
        super()._rejoin(name)
