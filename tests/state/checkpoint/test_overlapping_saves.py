"""Savers and loaders of one directory, stopped and killed at any file operation, always find a whole one."""

import os
import random
import signal
import threading
from unittest import mock

import numpy as np
import pytest

import kvstore
from kvserver.checkpoint import directory, storage, tensor_files
from kvstore.state.checkpoint import save
from tests.jobs import FORK, HEARTBEAT_S, PATIENCE_S, Job, successes
from tests.state.checkpoint.helpers import Box, listing

OPERATIONS = ("_list", "_size", "_read", "_write", "_make_directory", "_delete", "_delete_directory")


class Killed(BaseException):
    """Whatever it unwinds through cannot touch a file any more."""


class Scheduler:
    """Runs one thread at a time, and chooses by its seed which one makes the next file operation."""

    def __init__(self, seed):
        self._choose = random.Random(seed)
        self._actors = {}
        self._parked = threading.Semaphore(0)

    def run(self, bodies):
        def act(body, actor):
            try:
                self.pause()
                body()
            except Killed:
                pass
            except BaseException as error:
                errors.append(error)
            actor["done"] = True
            self._parked.release()

        errors = []
        for body in bodies:
            # Some are so much slower than others that they are as good as frozen.
            actor = {"turn": threading.Semaphore(0), "done": False, "dead": False}
            actor["speed"] = self._choose.choice([1, 30, 1000])
            self._actors[thread := threading.Thread(target=act, args=(body, actor))] = actor
            thread.start()
            assert self._parked.acquire(timeout=PATIENCE_S)
        while running := [actor for actor in self._actors.values() if not actor["done"]]:
            (actor,) = self._choose.choices(running, [one["speed"] for one in running])
            actor["dead"] = self._choose.random() < 0.007
            if self._choose.random() < 0.05:
                actor["speed"] = self._choose.choice([1, 30, 1000])
            actor["turn"].release()
            assert self._parked.acquire(timeout=PATIENCE_S)
        for error in errors:
            raise error

    def pause(self):
        if (actor := self._actors.get(threading.current_thread())) is None:
            return
        if not actor["dead"]:
            self._parked.release()
            actor["turn"].acquire()
        if actor["dead"]:
            raise Killed


@pytest.fixture
def contend(monkeypatch, tmp_path):
    """Two savers and two loaders, on a disk or on a store without directories."""
    current = []

    def pausing(real, name):
        def operation(location, *arguments):
            current[0].pause()
            if name == "_write" and type(location) is storage.Location and arguments[0]:
                # On a disk, others can see half a file.
                real(location, [b"".join(arguments[0])[:9]])
                current[0].pause()
                with open(location.path, "wb") as file:
                    return file.writelines(arguments[0])
            return real(location, *arguments)

        return operation

    for kind in (storage.Location, storage._Remote):
        for name in OPERATIONS:
            monkeypatch.setattr(kind, name, pausing(getattr(kind, name), name))
    monkeypatch.setattr(storage.ThreadPoolExecutor, "submit", mock.Mock(side_effect=RuntimeError))
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 64)
    monkeypatch.setattr("os.fsync", lambda _: None)

    def run(seed):
        path = f"{'memory://' * (seed % 2)}{tmp_path}/{seed}"
        saved = [0]
        current[:] = [Scheduler(seed)]

        def save(*numbers):
            for number in numbers:
                kv = kvstore.create("local")
                kv.init(["a", "b"], [np.full(10, number)] * 2)
                kv.register_state("box", Box(np.full(10, number)))
                try:
                    kv.save_checkpoint(path, number, keep_last=1 + seed // 2 % 2)
                    saved.append(number)
                except kvstore.CheckpointError as error:
                    if "began later and has finished" not in str(error):
                        raise

        def load():
            kv = kvstore.create("local")
            kv.register_state("box", box := Box())
            number = kv.load_checkpoint(path)
            assert {*box.value, *kv.pull("a"), *kv.pull("b")} == {number}
            return number

        save(1)
        current[0].run([lambda: save(2, 4), lambda: save(3, 5), lambda: [load(), load()], load])
        assert load() > 1 or saved == [0, 1], "a save that had returned is lost"
        save(6)
        assert load() == 6

    return run


@pytest.mark.parametrize("first", [0, 50, 100, 150])
def test_there_is_always_a_whole_checkpoint(contend, first):
    for seed in range(first, first + 50):
        contend(seed)


def test_a_save_that_cleared_up_before_its_commit_would_be_caught(contend, monkeypatch):
    def draft(*arguments):
        (made := directory.PendingSave(*arguments))._delete_older(1)
        return made

    monkeypatch.setattr(save, "PendingSave", draft)
    with pytest.raises((kvstore.CheckpointError, AssertionError)):
        list(map(contend, range(50)))


@pytest.mark.parametrize("before", ["__init__", "commit"])
def test_a_saver_that_wakes_after_it_was_dropped_changes_nothing(tmp_path, before):
    frozen = FORK.Event()

    def body(kv):
        def freezing(*arguments):
            frozen.set()
            os.kill(os.getpid(), signal.SIGSTOP)
            return real(*arguments)

        real, first_rank = getattr(directory.PendingSave, before), kv.rank
        if first_rank == 0:
            setattr(directory.PendingSave, before, freezing)
        kv.register_state("box", box := Box("stale"))
        kv.save_checkpoint(tmp_path)
        box.value = "new"
        kv.save_checkpoint(tmp_path)

    with Job(2, workers_min=1) as job:
        sleeper, other = job.start(body, heartbeat_timeout=HEARTBEAT_S)
        assert frozen.wait(PATIENCE_S)
        successes([other.outcome()])
        saved = listing(tmp_path)
        os.kill(sleeper.process.pid, signal.SIGCONT)
        assert isinstance(sleeper.outcome(), kvstore.KVStoreError)
    assert listing(tmp_path) == saved
    kv = kvstore.create("local")
    kv.register_state("box", box := Box())
    kv.load_checkpoint(tmp_path)
    assert box.value == "new"
