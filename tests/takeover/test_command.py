"""`kvstore run`, started as a user starts it."""

import os
import re
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import kvstore
from kvstore.integrations import options
from tests.jobs import finish

PROGRAMS = Path(__file__).parent / "programs"
RUN = ("-m", "kvstore", "run")
NEVER_USED = "kvstore: this program never used the store"


def torchrun(site, *arguments):
    """What the workers wrote to stderr."""
    launcher = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    ended = finish(site.start(*launcher, *arguments, env={"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}))
    assert ended.returncode == 0, ended.stderr
    return ended.stderr


def assert_reported(stderr):
    start, waiting, sent, _advice = re.findall("kvstore: (.*)", stderr)
    assert re.fullmatch(r"training \w+ \(.*B of gradients\) on 2 workers .* with the same numbers.", start)
    assert re.fullmatch(r"rank 0 spent [\d.]+ s waiting, \d+% of its training time.", waiting)
    assert re.fullmatch(r"it sent [1-9].*B for [1-9].*B of gradients, and so saved .*", sent)


@pytest.mark.parametrize(
    ("program", "runs"), [("nano_gpt", [[3], [6]]), ("with_timm", [[]]), ("with_trl", [[]])]
)
def test_a_program_ends_with_ddps_weights_and_rank_0_reports(site, tmp_path, program, runs):
    script, ddp, ours = PROGRAMS / f"{program}.py", tmp_path / "ddp", tmp_path / "ours"
    ddp.mkdir(), ours.mkdir()
    torchrun(site, script, ddp, *runs[-1])
    for arguments in runs:
        assert_reported(stderr := torchrun(site, *RUN, script, ours, *arguments))
        assert "backward() waits" not in stderr
        assert "gradients were read" not in stderr
    found, expected = (torch.load(folder / "ckpt.pt")["model"] for folder in (ours, ddp))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


SPAWNING = """
import datetime, sys, torch, torch.distributed as dist, torch.multiprocessing as mp

def train(rank):
    dist.init_process_group("gloo", "file://" + sys.argv[1], datetime.timedelta(hours=2), 2, rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.zeros_(model.module.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model(torch.tensor([1.0 + 2 * rank])).backward()
    optimizer.step()
    sys.stdout.write(f"{model.kv._engine.waits.timeout_s} {model.module.weight.item()}\\n")

if __name__ == "__main__":
    mp.spawn(train, nprocs=2)
"""


def test_spawned_children_are_taken_over_with_their_groups_timeout(site, tmp_path):
    (script := tmp_path / "spawning.py").write_text(SPAWNING)
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    ended = finish(site.start(sys.executable, *RUN, script, tmp_path / "group", env=env))
    assert ended.stdout.splitlines() == ["7200.0 -2.0"] * 2, ended.stderr
    assert_reported(ended.stderr)


SELF_PORTRAIT = """
import signal, sys
print(__name__, __spec__ and __spec__.name, sys.argv, sys.path, sys.flags, sys.stdout.write_through)
print([signal.getsignal(one) for one in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)])
print(sorted({"kvstore", "numpy", "torch"} & sys.modules.keys()), getattr(sys, "customized", None))
if "raise" in sys.argv:
    raise KeyError("of the script")
sys.exit(7)
"""


@pytest.mark.parametrize("program", [["portrait.py"], ["-m", "portrait"]])
@pytest.mark.parametrize("last", ["exit", "raise"])
def test_the_program_sees_and_leaves_what_it_would_under_python(site, tmp_path, program, last):
    (tmp_path / "portrait.py").write_text(SELF_PORTRAIT)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.customized = True")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}
    arguments = (*program, "--diloco", "-m", "--", "--help", "", last)
    plain, ours = (
        finish(site.start(sys.executable, "-u", "-O", *run, *arguments, env=env, cwd=tmp_path))
        for run in ((), RUN)
    )
    assert "[] True" in ours.stdout
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert ours.stderr == plain.stderr if last == "raise" else ours.stderr.startswith(NEVER_USED)


def test_a_command_gets_its_signals(site):
    code = "import time; print(flush=True); time.sleep(100)"
    process = site.start(sys.executable, *RUN, "python", "-c", code)
    process.stdout.readline()
    process.terminate()
    assert finish(process).returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("code", "env"), [("pass", {"RANK": "1"}), ("import kvstore; kvstore.create()", {})], ids=str
)
def test_other_ranks_and_programs_that_use_the_store_themselves_are_told_nothing(site, code, env):
    ended = finish(site.start(sys.executable, *RUN, sys.executable, "-c", code, env=env))
    assert ended.returncode == 0
    assert NEVER_USED not in ended.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name a script"),
        (["--compression", "zip", "a.py"], "the compression type must be one of"),
        (["--diloco", "every=3", "a.py"], "no setting 'every'"),
        (["--diloco", "a.py", "x"], "sync_every must be a whole number"),
    ],
)
def test_a_wrong_flag_is_refused_before_the_program_starts(site, arguments, words):
    ended = finish(site.start(sys.executable, *RUN, *arguments))
    assert ended.returncode == 2
    assert words in ended.stderr


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("compression", '"BF16"', {"type": "bf16"}),
        ("compression", " qbit, bits = 4 ", {"type": "qbit", "bits": 4}),
        ("compression", "none", None),
        ("diloco", "20", {"sync_every": 20}),
        ("diloco", "true", {}),
        ("diloco", "0", None),
        ("diloco", "sync-every=8,fragments=2,", {"sync_every": 8, "fragments": 2}),
        ("diloco", """'{"outer_optimizer": ["sgd", {"lr": 1}]}'""", {"outer_optimizer": ("sgd", {"lr": 1})}),
        ("approximate_clipping", "Yes", True),
    ],
)
def test_a_variable_as_people_type_it(name, text, value):
    with mock.patch.dict(os.environ, {f"KV_{name.upper()}": text}):
        assert options.read()[name] == value


def test_a_wrong_argument_of_patch_changes_nothing():
    with mock.patch.dict(os.environ):
        with pytest.raises(kvstore.Mismatch, match="needs 'bits'"):
            kvstore.patch(compression={"type": "qbit"}, per_parameter=True)
        assert not any(options.read().values())
