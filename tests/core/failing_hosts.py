"""The simulator, with hosts that each have a server and a worker, and that die, are cut off and come back."""

from kvserver.core.shard.shard import Shard
from kvserver.core.worker.worker import Worker
from kvserver.errors import ServerLost
from kvserver.updates import TorchUpdates
from kvserver.wire.replicas import Unreachable
from tests.core.failing_servers import FailingServers
from tests.core.simulator import COORDINATOR

FAULTS = ("cut", "cut", "cut", "heal", "kill host", "kill host 0", "kill host 0", "move", "add host")


class FailingHosts(FailingServers):
    """Host 0 has the coordinator. After "move", it is started again on a machine with another disk."""

    def __init__(self, seed, hosts, elastic=True):
        self.host_of = {f"worker {number}": f"server host {number}" for number in range(hosts)}
        self._cut, self._parted, self._given_up = set(), set(), set()
        size = (1, hosts) if elastic else None
        super().__init__(seed, list(self.host_of.values()), hosts, careful=False, elastic=size)

    def bring_back_all(self, script):
        """As a service manager would after the job: start server 0 again, while the lost hosts return."""
        self._faults.clear()
        if not self._is_down:
            self._lose_coordinator()
        self._start_coordinator()
        self._heal(*sorted(self._cut))
        return self.run(script)

    def _add_server(self, name, machine, host, coordinates=False):
        self.host_of[name] = host
        super()._add_server(name, machine, host, coordinates)

    def _on(self, host):
        return [name for name, own in self.host_of.items() if own == host and name not in self._dead]

    def _strike(self, fault):
        has_begun = all(worker.start for worker in self.workers)
        if fault == "heal" and self._cut:
            self._heal(self.random.choice(sorted(self._cut)))
            return True
        if not has_begun or self._is_down or not self._is_at_work():
            return False
        others = sorted({host for host in self.host_of.values() if self._on(host)} - {self.first_machine})
        if fault in ("kill host 0", "move"):
            self._kill_first(moves=fault == "move")
        elif fault == "add host":
            name = next(self._names)
            self._add_server(name, Shard(TorchUpdates()), f"host of {name}")
        elif fault == "part":
            self._parted = {"server host 1", "server host 2"}
        elif fault == "cut" and others:
            self._cut.add(host := self.random.choice(others))
            self.frozen.update(self._on(host))
        elif fault == "kill host" and others:
            for name in self._on(self.random.choice(others)):
                self.kill(name)
        return True

    def _kill_first(self, moves):
        with_workers = self.random.random() < 0.8
        for name in self._on(self.first_machine):
            if with_workers and name != self._first:
                self.kill(name)
        self._lose_coordinator()
        if moves:
            self.first_machine = "spare" if self.first_machine == "server host 0" else "server host 0"

    def _lose_coordinator(self):
        """A host that is cut off never hears what this coordinator has told it."""
        for name in (name for host in self._cut for name in self._on(host)):
            self._queues[COORDINATOR, name, "control"].clear()
        super()._lose_coordinator()

    def _heal(self, *hosts):
        for host in hosts:
            self._cut.remove(host)
            self.frozen.difference_update(self._on(host))

    def _is_parted(self, *names):
        return {self.host_of.get(name) for name in names} == self._parted

    def _choices(self):
        choices = super()._choices()
        if not self._parted:
            return choices
        choices = [one for one in choices if not (one[0] == "_deliver" and self._is_parted(*one[1:3]))]
        return choices + [
            ("_give_up", name, number)
            for name, machine in self.machines.items()
            if name not in self._dead
            for number in (machine.transfers if isinstance(machine, Worker) else machine.roles.follower).links
            if self._is_parted(name, self._routes[name].get(number)) and (name, number) not in self._given_up
        ]

    def _give_up(self, name, number):
        """What a data port does once a connection has not come back."""
        self._given_up.add((name, number))
        text = f"{name} lost its connection to {self._routes[name][number]}"
        if isinstance(machine := self.machines[name], Worker):
            machine.report_unreachable(number, ServerLost(text))
        else:
            machine.tell_coordinator(Unreachable(number, text))
        self._active[name] = None

    def _is_over(self):
        return not self._away - self.frozen and super()._is_over()
