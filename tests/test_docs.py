"""The docs' code runs, their commands parse, their links lead somewhere, and the messages they quote exist.

A page's Python blocks run in order, on both workers of one job. `Prelude` has the names that they assume.
"""

import argparse
import contextlib
import inspect
import io
import re
import shlex
import sys
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DistributedSampler, TensorDataset

import kvserver.cli
import kvstore
import kvstore.cli
import kvstore.distributed
import kvstore.federated
from tests.jobs import run_job, successes

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FEDERATED = ROOT / "docs/federated.md"
MANUAL_WORDS_MAX = 24_000
PUBLIC = {
    name: getattr(module, name)
    for module in (kvstore, kvstore.distributed, kvstore.federated)
    for name in module.__all__
}
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_CALL = re.compile(r"^(?:kvstore\.)?(\w+)(\(.*?\))$", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(
    r"(?:^|\s)(kvserver|kvstore) +((?:run|serve|launch|check|status|bench|aggregate|--\w+)\b[^|]*)$"
)
_ADDRESS = re.compile(r'"[\w.-]+:\d+"')
# What would not fit in a test.
_SMALLER = {"100_000_000": "1_000", "rounds=100": "rounds=2", "data_port=9092": "data_port=0"}


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def blocks(page):
    text = page.read_text()
    return [
        Block(page, text.count("\n", 0, fence.start(2)) + 1, *fence.groups())
        for fence in _FENCE.finditer(text)
    ]


def prose(page):
    return _FENCE.sub("", page.read_text())


def signatures(block):
    """If the block only shows how public functions are declared: each of them, with that declaration."""
    calls = _CALL.findall(block.text)
    if block.language != "python" or _CALL.sub("", block.text).strip():
        return []
    declared = {}
    try:
        for name, parameters in calls:
            exec(f"def {name}{parameters.replace(', ...', '')}: pass", {}, declared)
        return [(PUBLIC[name], function) for name, function in declared.items()]
    except (SyntaxError, KeyError):
        return []


def scripts(page):
    return [block for block in blocks(page) if block.language == "python" and not signatures(block)]


class Prelude:
    """Each name is made when a block first reads it. The workers have one model, and different data."""

    steps = epochs = 2
    block_size = 8
    loss_fn = loss_of = staticmethod(nn.functional.mse_loss)

    def __init__(self, code, kv):
        self._code, self.kv = code, kv
        generator = torch.Generator().manual_seed(kv.rank if kv else 0)
        self.inputs, self.targets = torch.randn(2, 8, 4, generator=generator)
        self.dataset = self.data = TensorDataset(self.inputs, self.targets)
        self.loader = [(self.inputs, self.targets)] * 3
        self.weights, self.gradient, self.grads = torch.zeros(3), torch.ones(3), list(torch.ones(3, 2))
        self.sparse_gradient = torch.ones(1, 64).to_sparse(1).sparse_resize_((1_000, 64), 1, 1)
        self.scaler = torch.amp.GradScaler("cpu")
        self.net = self.build_model()

    def build_model(self):
        torch.manual_seed(0)
        return nn.Linear(4, 4)

    @cached_property
    def model(self):
        assumes_wrapper = re.search(r"model\.kv|DistributedOptimizer\(", self._code)
        wraps = "DistributedDataParallel(" in self._code
        return kvstore.DistributedDataParallel(self.net) if assumes_wrapper and not wraps else self.net

    @cached_property
    def ddp(self):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        return nn.parallel.DistributedDataParallel(self.net)

    @cached_property
    def optimizer(self):
        return torch.optim.SGD(self.net.parameters(), lr=0.1)

    @cached_property
    def adamw(self):
        return torch.optim.AdamW(self.net.parameters())

    @cached_property
    def scheduler(self):
        return torch.optim.lr_scheduler.StepLR(self.optimizer, 1)

    @cached_property
    def learner(self):
        return kvstore.distributed.data_parallel_distributed_learner(self.optimizer)

    @cached_property
    def loss(self):
        return self.loss_of(self.net(self.inputs), self.targets)

    def accuracy(self, model):
        return -self.loss_of(model(self.inputs), self.targets).item()

    def train(self, step):
        self.train_one_epoch(self.net, self.data)

    def train_one_epoch(self, model, data):
        model.zero_grad()
        self.loss_of(model(self.inputs), self.targets).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()


class Names(dict):
    """A block's globals."""

    def __init__(self, prelude, earlier):
        super().__init__(kvstore=kvstore, torch=torch, nn=nn, DistributedSampler=DistributedSampler)
        self.prelude, self._known = prelude, {**PUBLIC, **earlier}

    def __missing__(self, name):
        return getattr(self.prelude, name) if name in dir(self.prelude) else self._known[name]


def run(block, kv=None, earlier=(), address="127.0.0.1:0"):
    """Run a block with `address` in place of its own, check what it prints, and return its names."""
    code = _ADDRESS.sub(f'"{address}"', block.text)
    for large, small in _SMALLER.items():
        code = code.replace(large, small)
    names = Names(Prelude(code, kv), dict(earlier))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile("\n" * (block.line - 1) + code, str(block.page), "exec"), names)
    for promised in re.findall(r"print\(.*\)  # (tensor\(.*\))$", code, re.MULTILINE):
        assert promised in printed.getvalue(), block
    return names


def jobs():
    """One for each page, and for each type of store on it."""
    for page in PAGES:
        by_type = {}
        for block in scripts(page) if page != FEDERATED else []:
            by_type.setdefault("dist_async" if '"dist_async"' in block.text else "dist_sync", []).append(
                block
            )
        for type, group in by_type.items():
            yield pytest.param(type, group, id=f"{page.name}-{type}")


@pytest.mark.parametrize(("type", "group"), list(jobs()))
def test_a_pages_code_runs_and_leaves_the_workers_with_one_model(type, group, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def body(kv):
        return {str(block): run(block, kv).prelude.net.weight.tolist() for block in group}

    first, second = run_job(body, type=type)
    assert first == second


def test_the_federated_pages_top_and_trainers_train_one_model(site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    top, trainer, *others = scripts(FEDERATED)
    address = str(site.reserve()[1])

    def lead():
        run(top, address=address)

    def follow():
        return run(trainer, address=address).keys() >= {"MyTrainer"}

    def read_on():
        earlier = {"MyTrainer": kvstore.federated.Trainer}
        models = [run(block, earlier=earlier).prelude.net for block in others]
        return any(not torch.equal(model.weight, Prelude("", None).net.weight) for model in models)

    roles = [site.spawn(body, KV_TOKEN="docs") for body in (lead, follow, follow)]
    # One by one, since trainers would wait for a top that has failed.
    assert [successes([role.outcome()]) for role in roles] == [[None], [True], [True]]
    assert successes([site.spawn(read_on).outcome()]) == [True], "the checkpoint has a trained model"


@pytest.mark.parametrize("block", [one for page in PAGES for one in blocks(page) if signatures(one)], ids=str)
def test_a_documented_signature_is_the_real_one(block):
    for real, documented in signatures(block):
        actual = inspect.signature(real).parameters
        for place, (name, shown) in enumerate(inspect.signature(documented).parameters.items()):
            assert name in actual
            assert shown.default in (shown.empty, actual[name].default), name
            assert shown.default is not shown.empty or list(actual).index(name) == place, name


def commands(page):
    """The command lines in its blocks, and those in its text that have arguments."""
    code = "".join(block.text for block in blocks(page) if block.language != "python")
    quoted = [text for text in re.findall(r"`([^`]+)`", prose(page)) if "--" in text]
    for line in [*code.replace("\\\n", " ").splitlines(), *quoted]:
        if match := _COMMAND.search(" ".join(line.split())):
            arguments = re.sub(r"\b(N|S|MIN|MAX|PORT)\b", "1", match[2]).replace("$", "").removesuffix("&")
            yield match[1], shlex.split(arguments, comments=True)


def test_every_command_line_parses(monkeypatch):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_exit(parser, arguments):
        parse(parser, arguments)
        sys.exit(0)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_exit)
    mains = {"kvserver": kvserver.cli.main, "kvstore": kvstore.cli.main}
    found = [(page.name, *command) for page in PAGES for command in commands(page)]
    assert {program for _, program, _ in found} == mains.keys()
    for page, program, arguments in found:
        with pytest.raises(SystemExit) as ended:
            mains[program](arguments)
        assert not ended.value.code, f"{page}: {program} {shlex.join(arguments)}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_examples_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for example in re.findall(r"examples/\w+\.py", page.read_text()):
        assert (ROOT / example).exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_source_files_exist(page):
    """A page may leave out the start of a path."""
    folders = [ROOT / name for name in ("benchmarks", "client", "examples", "kvserver", "tests")]
    paths = [path.as_posix() for folder in folders for path in folder.rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", prose(page))
    assert not [name for name in named if not any(path.endswith(f"/{name}") for path in paths)]


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    names = [*PUBLIC, *dir(kvstore.KVStore), *dir(kvstore.Handle)]
    assert not [name for name in names if name[0] != "_" and not re.search(rf"[`.]{name}\b|\b{name}\(", text)]


def test_the_manual_stays_short():
    manual = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    assert sum(len(page.read_text().split()) for page in manual) <= MANUAL_WORDS_MAX


def test_troubleshooting_quotes_real_messages():
    paths = [*(ROOT / "kvserver").rglob("*.py"), *(ROOT / "client").rglob("*.py")]
    source = re.sub(r'"\n +f?"', "", "".join(path.read_text() for path in paths))  # Joins split strings.
    quoted = re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    pieces = [piece for message in quoted for piece in message.split(" … ")]
    assert pieces
    assert not [piece for piece in pieces if piece not in source]
