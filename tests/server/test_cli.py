"""The `kvserver` command's help and errors, and `kvserver status`."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

import kvserver
import kvstore.cli
from kvserver.cli import VERBS, main, parse
from tests.jobs import FORK, PATIENCE_S, SOCKETS_ONLY, Job, eventually, successes


def test_version(site):
    assert site.run("--version").stdout == f"kvserver {kvserver.__version__}\n"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("", "serve launch status examples KV_TOKEN"),
        ("serve", "--bind --join --workers --servers --data-port --advertise --token-file"),
        ("launch", "--workers --servers COMMAND"),
        ("status", "HOST:PORT --json --token-file"),
    ],
)
def test_help(capsys, command, words):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    text = capsys.readouterr().out
    assert [word for word in words.split() if word not in text] == []


@pytest.mark.parametrize("verb", VERBS)
def test_both_commands_have_each_verb_with_the_same_flags(capsys, verb):
    flags = []
    for program, command in (("kvserver", main), ("kvstore", kvstore.cli.main)):
        with pytest.raises(SystemExit, match="0"):
            command([verb, "--help"])
        text = capsys.readouterr().out
        assert text.startswith(f"usage: {program} {verb}")
        flags.append(set(re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)))
    assert flags[0] == flags[1] != set()


@pytest.mark.parametrize("verb", ["status", "ls", "export a.safetensors"])
def test_the_verbs_that_connect_to_a_store_take_the_same_flags(verb):
    args = parse(f"{verb} --address a:1 --timeout 2 --token-file t".split())
    assert (str(args.address), args.timeout, args.token_file) == ("a:1", 2, "t")


def test_a_server_verb_imports_neither_torch_nor_kvstore():
    code = (
        "import sys; from kvserver.cli import parse\n"
        "for verb in ('serve', 'status', 'read-only-token'): parse([verb])\n"
        "print({'torch', 'kvstore'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("", "required: COMMAND"),
        ("serve", "pass --workers N"),
        ("serve --workers 0", "--workers: expected a whole number from 1"),
        ("serve --workers 2 --servers two", "--servers: expected a whole number"),
        ("serve --workers 2 --bind 9091", "'9091' is not an address"),
        ("serve --workers 2 --timeout nan", "positive number of seconds"),
        ("serve --workers 2 --token sesame", "unrecognized arguments"),
        ("serve --join :1 --workers 2", "belong to the coordinator"),
        ("serve --join :1 --bind :2 --data-port 3", "one port"),
        ("launch --workers 2 --", "name the workers' command"),
        ("status host:port", "'host:port' is not an address"),
    ],
)
def test_a_wrong_command_line_is_explained(capsys, line, complaint):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert complaint in capsys.readouterr().err


def test_status_without_a_job(site, caplog):
    _, address = site.reserve()
    assert main(["status", str(address)]) == 1
    assert f"no coordinator answers at {address}: Connection refused" in caplog.text


def test_status_shows_who_waits_for_what_and_where_the_bytes_are(monkeypatch, capsys, caplog):
    seen = FORK.Event()

    def body(kv):
        kv.init(range(100), [np.zeros(1000, np.float32)] * 100)
        kv.init("large", np.zeros(1_400_000, np.float32))
        if kv.rank == 1:
            seen.wait(PATIENCE_S)
        kv.pushpull("\x1b[2Jlate", np.zeros(1))

    def status(*arguments):
        assert main(["status", *arguments]) == 0
        return capsys.readouterr().out

    def once_rank_0_waits():
        state = json.loads(status(job.servers.address, "--json"))
        return any("round 1 of key" in (worker["waiting_for"] or "") for worker in state["workers"]) and state

    with Job(2, 3) as job:
        assert main(["status", job.servers.address]) == 1
        assert "AuthError" in caplog.text
        monkeypatch.setenv("KV_TOKEN", job.servers.token)
        monkeypatch.setenv("KV_ADDRESS", job.servers.address)
        assert status().startswith("forming, 0 keys, encrypted, waiting for 2 of 2 workers")

        workers = job.start(body, SOCKETS_ONLY)
        state = eventually(once_rank_0_waits, "rank 0 waits")
        assert (state["state"], state["keys"], state["error"]) == ("running", 102, None)
        assert [worker["rank"] for worker in state["workers"]] == [0, 1]
        assert state["workers"][0]["sent_bytes"] == pytest.approx(6e6, abs=8)
        assert [server["stored_bytes"] for server in state["servers"]] == pytest.approx([2e6] * 3, rel=0.02)

        text = status()
        assert re.search(rf"^0 +pid {workers[0].process.pid} .* 6\.0 MB .*round 1 of key .*late", text, re.M)
        assert "\x1b" not in text
        seen.set()
        successes([worker.outcome() for worker in workers])
