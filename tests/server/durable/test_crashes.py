"""The store is killed, or its disk fails, at each file operation. What it has acknowledged must stay."""

import copy
import itertools

import numpy as np
import pytest

import kvstore
from tests.server.durable.stores import Disk, ForkedStore

SIZE = 20_000


class History:
    """Each action returns a function for a client or a job, and notes in `state` what that is to leave."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.state = {}
        self.versions = set()
        """All that a publish has returned, or a reader has seen."""

    def values(self, size):
        return self.random.standard_normal(size, np.float32)

    def publish(self):
        values = self.state["model"] = self.values(SIZE)
        return "client", lambda kv: self._check_new(kv.publish("model", {"w": values}))

    def publish_a_patch(self):
        values = self.state["model"] = self.state["model"].copy()
        values[self.random.integers(SIZE, size=20)] += 1
        return "client", lambda kv: (kv.fetch("model"), self._check_new(kv.publish("model", {"w": values})))[
            1
        ]

    def delete(self):
        names = [name for name in ("model", "small") if self.state.pop(name, None) is not None]
        return "client", lambda kv: kv.delete(names)

    def change_a_little(self):
        small, row, rows = self.values(3), int(self.random.integers(SIZE)), self.values(4).reshape(1, 4)
        self.state["small"], self.state["table"] = small, self.state["table"].copy()
        self.state["table"][row] = rows

        def job(kv):
            kv.pushpull("small", small.copy())
            kv.init_table("table", (SIZE, 4), std=0)
            kv.push("table", kvstore.Rows(np.array([row]), rows))

        return "job", job

    def change_a_lot(self):
        large = self.state["large"] = self.values(4 * SIZE)
        self.state.setdefault("table", np.zeros((SIZE, 4), np.float32))
        return "job", lambda kv: (
            kv.init_table("table", (SIZE, 4), std=0),
            kv.pushpull("large", large.copy()),
            None,
        )[2]

    def _check_new(self, version):
        assert version not in self.versions, "a version's number is given out twice"
        return version

    def try_action(self, store, action):
        """Return whether it was acknowledged."""
        kind, body = action(self)
        outcome = store.try_client(body) if kind == "client" else store.start(body)[0].outcome()
        if isinstance(outcome, Exception):
            assert isinstance(outcome, kvstore.ServerLost | kvstore.CheckpointError), outcome
        elif outcome:
            self.versions.add(outcome)
        return not isinstance(outcome, Exception)

    def check(self, store, other_state):
        """Each name has its value in `state` or, after an action that was not acknowledged, the other one."""

        def read(kv):
            names = kv.keys()
            found = {name: np.asarray(kv.pull(name)) for name in names if name != "model"}
            version, model = kv.fetch("model") if "model" in names else (None, None)
            return version, found | ({"model": model["w"]} if model else {})

        version, found = store.client(read)
        matches = [
            {name for name in {*found, *state} if not np.array_equal(found.get(name), state.get(name))}
            for state in (self.state, other_state)
        ]
        assert not matches[0] & matches[1], f"{matches[0] & matches[1]} are lost"
        assert not {"small", "table"} <= matches[0] | matches[1] or not all(matches), (
            "a part of a job is there"
        )
        self.state = found
        self.versions.add(version)


ACTIONS = [
    History.publish,
    History.publish_a_patch,
    History.delete,
    History.change_a_little,
    History.change_a_lot,
]


@pytest.mark.parametrize("action", ACTIONS, ids=lambda action: action.__name__)
@pytest.mark.parametrize("strike", ["kill", "fail"])
def test_all_that_was_acknowledged_is_there_after_a_restart(tmp_path, strike, action):
    disk, history, before = Disk(tmp_path, strike), History(ACTIONS.index(action)), {}
    for operation in itertools.count():
        with ForkedStore(disk, servers=1 + operation % 2) as store:
            history.check(store, before)
            for needed, name in [(History.change_a_lot, "table"), (History.publish, "model")]:
                assert name in history.state or history.try_action(store, needed)
            if action is History.delete and "small" not in history.state:
                assert history.try_action(store, History.change_a_little)
            before = copy.copy(history.state)
            disk.strike_at(operation)
            if history.try_action(store, action):
                before = history.state
            elif strike == "fail":
                assert "Input/output error" in store.status()["snapshot_error"]
                if action in (History.publish, History.publish_a_patch, History.delete):
                    # What was refused has not happened, though the disk may have some of it.
                    refused, history.state = history.state, before
                    history.check(store, before)
                    before = refused
        has_struck = disk.has_struck.value
        disk.strike_at(None)
        if not has_struck:
            break
    assert operation >= 5
    with ForkedStore(disk) as store:
        history.check(store, before)
