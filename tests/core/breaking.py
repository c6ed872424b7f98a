"""The simulator, with connections that break at any message and are made again."""

from collections import defaultdict, deque
from functools import partial

from kvserver.core.link.resumption import Conversation, is_repeated
from kvserver.core.shard.shard import Shard
from kvserver.limits import FIRST_SHARD
from kvserver.wire.framing import decode_control, encode_control
from tests.core.simulator import Simulator

BACK = {"up": "down", "down": "up", "control": "control"}


class DataLane(deque):
    """One direction of a connection, with the end that sends into it."""

    def __init__(self):
        super().__init__()
        self.received = 0

    def arrive(self, batch):
        if batch.entries and is_repeated(batch, self.received):
            return None
        self.received += bool(batch.entries)
        return batch


class ControlLane(deque):
    def __init__(self):
        super().__init__()
        self.end = Conversation(lambda *frames: deque.append(self, frames))
        self.repeat = self.end.repeat

    def append(self, message):
        self.end.send(encode_control(message))

    def extend(self, messages):
        for message in messages:
            self.append(message)

    def arrive(self, frames):
        return decode_control(frames[0]) if self.end.is_next(list(frames[1:])) else None


class Lanes(defaultdict):
    def __missing__(self, ends):
        return self.setdefault(ends, ControlLane() if ends[2] == "control" else DataLane())


class BreakingSimulator(Simulator):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self._repeats_due = 0
        self.at(5, self._break)

    def _new_queues(self):
        return Lanes()

    def _break(self):
        self.at(self.steps + self.random.randint(5, 60), self._break)
        source, target, plane = ends = self.random.choice(list(self._queues))
        if plane not in BACK or not self._is_connected(source, target):  # Shared memory does not break.
            return
        for way in (ends, (target, source, BACK[plane])):
            (lane := self._queues[way]).clear()
            # libzmq makes a control connection again by itself, so new messages may come before the old.
            if plane == "control":
                self._repeats_due += 1
                self.at(self.steps + self.random.randint(1, 2), partial(self._repeat, lane, source, target))
            elif link := self._link(*way):
                lane.extend(link.unacknowledged())

    def _link(self, source, target, plane):
        """The link through which `source` sends."""
        machine = self.machines[source if plane == "up" else target]
        transfers = None if isinstance(machine, Shard) else machine.transfers
        if plane == "up":
            number = next(number for number, name in self._routes[source].items() if name == target)
            return (transfers or machine.roles.follower).links.get(number)
        shard = self.machines[source]
        return shard.link_to(transfers._rank if transfers else FIRST_SHARD + machine.segments.job.number)

    def _repeat(self, lane, *names):
        self._repeats_due -= 1
        if self._is_connected(*names):
            lane.repeat()

    def _is_connected(self, *names):
        return True

    def _is_over(self):
        return not self._repeats_due and super()._is_over()

    def _deliver(self, source, name, plane):
        lane = self._queues[source, name, plane]
        if plane not in BACK:
            super()._deliver(source, name, plane)
        elif (message := self._queues[name, source, BACK[plane]].arrive(lane.popleft())) is not None:
            lane.appendleft(message)
            super()._deliver(source, name, plane)
