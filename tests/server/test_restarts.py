"""`kvserver launch --max-restarts`, and elastic jobs under the launcher."""

import json
import sys

import psutil
import pytest

from tests.jobs import HEARTBEAT_S, KVSERVER, finish

PRELUDE = """
import json, os, signal, sys, time
import numpy, kvstore
slot, life = int(os.environ["RANK"]), int(os.environ["KV_RESTART_COUNT"])
def say(*things):
    os.write(1, json.dumps(things).encode() + b"\\n")
def die():
    os.kill(os.getpid(), signal.SIGKILL)
def kill_server(index, number=signal.SIGKILL):
    from kvserver.observe.status import fetch_status, Address
    status = fetch_status(Address.parse(os.environ["KV_ADDRESS"]), os.environ["KV_TOKEN"])
    os.kill(int(status["servers"][index]["process"].split()[1]), number)
def step(kv):
    kv.pushpull("w", numpy.ones(1))
    kv.next_step()
"""


@pytest.fixture
def launch(site, tmp_path):
    def launch(flags, script):
        command = sys.executable, "-c", PRELUDE + script, tmp_path
        result = finish(site.start(*KVSERVER, "launch", *flags.split(), "--", *command))
        return result, sorted(map(json.loads, result.stdout.splitlines()))

    return launch


@pytest.mark.parametrize(
    ("workers", "strike", "cause"), [("2", "die()", "rank 1"), ("1:2", "kill_server(1)", "server 1")]
)
def test_a_failed_job_is_started_again_and_resumes_from_its_checkpoint(launch, workers, strike, cause):
    script = f"""
with kvstore.create() as kv:
    kv.init("total", numpy.zeros(1))
    first = kv.load_checkpoint(sys.argv[1], missing_ok=True) or 0
    for done in range(first, 4):
        if (life, slot, done) == (0, 1, 2):
            {strike}
            # A server can take a while to die, and no further checkpoint may be saved meanwhile.
            kv.scope("never").barrier()
        kv.push("total", kv.pull("total") / 2 + 1)
        kv.save_checkpoint(sys.argv[1], extra=done + 1)
    say(life, first, kv.pull("total").item())
"""
    result, said = launch(f"--workers={workers} --servers=2 --max-restarts=3", script)
    assert (result.returncode, said) == (0, [[1, 2, 8]] * 2), result.stderr
    assert f"the job failed: {cause} was killed by signal 9" in result.stderr
    assert "starting the job again (restart 1 of 3)" in result.stderr


@pytest.mark.parametrize("workers", ["1", "2:2"])
def test_restarts_come_to_an_end(launch, workers):
    result, _ = launch(f"--workers={workers} --max-restarts=1", "sys.exit(3)")
    assert (result.returncode, result.stderr.count("(restart ")) == (3, 1), result.stderr
    assert "exited with status 3" in result.stderr.splitlines()[-1]


def test_a_dead_worker_is_replaced_and_the_others_run_on(launch):
    script = """
with kvstore.create() as kv:
    kv.enter()
    while kv.step < 6:
        if (life, slot, kv.step) == (0, 0, 1):
            die()
        if (life, slot, kv.step) == (0, 1, 4):
            raise ZeroDivisionError
        step(kv)
    say(slot, life, kv.joined_late, kv.num_workers)
"""
    # With MIN at MAX, the job waits for each replacement.
    result, said = launch("--workers=3:3 --max-restarts=2", script)
    assert (result.returncode, said) == (0, [[0, 1, True, 3], [1, 2, True, 3], [2, 0, False, 3]]), (
        result.stderr
    )
    assert "started as rank 0 was killed by signal 9; starting another (restart 1 of 2)" in result.stderr
    assert "started as rank 1 exited with status 1; starting another (restart 2 of 2)" in result.stderr


def test_a_job_that_finishes_without_some_workers_has_succeeded(launch):
    script = f"""
marker = sys.argv[1] + "/replaced"
if life:
    say("starting", os.getpid())
    open(marker, "w").close()
    time.sleep(600)
with kvstore.create(heartbeat_timeout={HEARTBEAT_S}) as kv:
    step(kv)
    if slot == 1:
        die()
    if slot == 2:
        say("frozen", os.getpid())
        os.kill(os.getpid(), signal.SIGSTOP)
    if slot == 3:
        sys.exit(0)
    while not os.path.exists(marker):
        time.sleep(0.01)
    step(kv)
# The launcher must wait for this, however long after the job it comes.
time.sleep(0.5)
say("saved", 0)
"""
    result, said = launch("--workers=1:4 --max-restarts=5", script)
    assert (result.returncode, [word for word, _ in said]) == (0, ["frozen", "saved", "starting"]), (
        result.stderr
    )
    assert result.stderr.count("starting another") == 1
    assert not any(psutil.pid_exists(pid) for _, pid in said if pid)


@pytest.mark.parametrize(
    ("workers", "script", "code", "words"),
    [
        ("1:2", "kv = kvstore.create(); slot and die(); step(kv)", 0, "to watch it"),
        ("2:2", "kv = kvstore.create(); slot and die(); step(kv)", 137, "1 of at least 2 workers are left"),
        ("1:1", "kvstore.create().close(); sys.exit(3)", 3, "failed: rank 0 exited with status 3"),
        ("1:2", "pass", 0, "to watch it"),
    ],
    ids=["enough are left", "too few are left", "fails after the job", "no store"],
)
def test_without_restarts_an_elastic_job_exits_0_only_if_it_finished(launch, workers, script, code, words):
    result, _ = launch(f"--workers={workers}", script)
    assert result.returncode == code, result.stderr
    assert words in result.stderr


@pytest.mark.parametrize(
    ("workers", "server", "how"),
    [
        ("2", 0, "SIGKILL"),
        ("1:2", 1, "SIGKILL"),
        ("1:2", 0, "SIGSTOP"),
        ("2", 1, "SIGSTOP"),
    ],
)
def test_with_replicas_a_lost_server_is_replaced_and_the_job_goes_on(launch, workers, server, how):
    script = f"""
def is_whole():
    from kvserver.observe.status import fetch_status, Address
    status = fetch_status(Address.parse(os.environ["KV_ADDRESS"]), os.environ["KV_TOKEN"])
    return status["failovers"] == 1 and len(status["servers"]) == 2 and not status["unprotected_bytes"]
with kvstore.create() as kv:
    kv.init("w", numpy.arange(500_000.0))
    if slot == 0:
        time.sleep(3 * {how == "SIGSTOP"})  # Until the launcher has seen it in the job.
        kill_server({server}, signal.{how})
    kv.pull("w")
    kv.barrier()
    while not kv.pushpull("sum", numpy.ones(500_000)).all() or not kv.broadcast_object(slot or is_whole()):
        time.sleep(0.1)
    say(life, kv.pull("w").tolist() == list(range(500_000)))
"""
    result, said = launch(f"--workers={workers} --servers=2 --replicas=2 --max-restarts=1", script)
    assert (result.returncode, said) == (0, [[0, True]] * 2), result.stderr
    assert "was killed by signal 9; starting another (restart 1 of 1)" in result.stderr
    assert "The job goes on, with the copies of its keys" in result.stderr
