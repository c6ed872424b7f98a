"""`kvserver status --watch` and `serve --metrics-port`."""

import http.client
import json
import os
import pty
import re
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

import kvstore
from kvserver.observe.live import render
from kvserver.transport.address import LOOPBACK
from tests.jobs import FORK, KVSERVER, PATIENCE_S, Job, eventually, finish, successes

MARKUP = "[bold]:smile:[/oops]\x1b[2J"


def scrape(port):
    connection = http.client.HTTPConnection(LOOPBACK, port, timeout=PATIENCE_S)
    try:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    finally:
        connection.close()
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


def read_terminal(terminal, until):
    shown = b""
    while until not in shown:
        shown += os.read(terminal, 65536)
    return shown


def test_every_view_names_the_straggler_and_ends_with_the_job(site):
    go = FORK.Event()

    def body(rank):
        with kvstore.create(address=address, rank=rank) as kv:
            kv.pushpull(MARKUP, np.ones(100_000, np.float32))
            kv.next_step()
            if rank == 1:
                go.wait(PATIENCE_S)
            kv.pushpull(MARKUP, np.ones(100_000, np.float32))

    server, address = site.serve("--bind=:0", "--workers=3", "--metrics-port=0")
    port = int(re.search(rf"http://{LOOPBACK}:(\d+)/metrics", server.stderr.readline().decode())[1])
    assert {one.laddr.ip for one in psutil.Process(server.pid).net_connections("tcp")} == {LOOPBACK}
    assert scrape(port)["kvserver_job_state", "forming"] == 1
    workers = [site.spawn(lambda rank=rank: body(rank)) for rank in range(3)]
    lines = site.start(*KVSERVER, "status", address, "--watch", "--json")
    terminal, theirs = pty.openpty()
    site.callback(os.close, terminal)
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "200", "LINES": "40"}
    view = site.enter_context(
        subprocess.Popen([*KVSERVER, "status", address, "--watch"], stdout=theirs, env=env)
    )
    site.callback(view.kill)
    os.close(theirs)

    def is_held_up(job):
        """Rank 1 may have been late for round 1 as well, and the reports of a wave differ in age."""
        places = [(one["step"], one["round"]) for one in job["workers"]]
        return (
            job["straggler"] == 1
            and places == [(1, 2), (1, 1), (1, 2)]
            and "round 2" in (job["workers"][0]["waiting_for"] or "")
        )

    job = next(filter(is_held_up, map(json.loads, lines.stdout)))
    assert job["workers"][0]["waited_s"] > 0
    assert all(one["memory_bytes"] > 1e7 for one in job["workers"] + job["servers"])

    def once_all_pushes_show():
        seen = scrape(port)
        return (
            seen["kvserver_job_straggler",] == 1
            and seen["kvserver_received_bytes_total",] == 5 * 400_000
            and seen
        )

    figures = eventually(once_all_pushes_show, "the metrics catch up")
    assert figures["kvserver_worker_received_bytes_total", "1"] in (0, 400_000)
    assert figures["kvserver_server_stored_bytes", "0"] == 400_000

    shown = read_terminal(terminal, rb"[bold]:smile:[/oops]\x1b[2J")
    assert b"\x1b[2J" not in shown
    read_terminal(terminal, b"the straggler is rank 1")
    view.send_signal(signal.SIGINT)
    read_terminal(terminal, b"\x1b[?25h")  # The cursor is back.
    assert view.wait(PATIENCE_S) == 128 + signal.SIGINT

    console = Console(width=80, height=10, record=True)
    console.print(render({**job, "workers": job["workers"] * 5}, 80, 10))
    assert re.search(r"^ +1 .*\nand 14 more", console.export_text(), re.M)

    go.set()
    successes([worker.outcome() for worker in workers])
    last = json.loads(lines.stdout.readlines()[-1])
    assert (last["state"], last["error"], finish(lines).returncode) == ("stopping", None, 0)
    assert finish(server).returncode == 0


def test_watching_a_job_that_fails_ends_with_its_error(site):
    with Job() as job:
        watcher = site.start(*KVSERVER, "status", "--watch", env=job.servers.env(0))
        assert watcher.stdout.readline().startswith(b"forming")
        job.start(lambda kv: kv.barrier() if kv.rank else 1 / 0)
        text = watcher.stdout.read().decode()
    assert re.search(r"^stopping, 0 keys.*: rank 0 .* ZeroDivisionError", text, re.M)
    assert finish(watcher).returncode == 1


@pytest.mark.parametrize(("flag", "code"), [("--metrics-port={}", 1), ("--metrics-host=localhost", 2)])
def test_metrics_that_cannot_be_served_stop_the_server(site, flag, code):
    holder, address = site.reserve()
    holder.listen()
    result = site.run("serve", "--bind=:0", "--workers=1", flag.format(address.port))
    assert result.returncode == code
    assert (f"cannot serve metrics on {address}", "needs --metrics-port")[code - 1] in result.stderr


def test_what_is_not_asked_for_is_not_imported(site):
    code = "import sys, kvserver.cli, kvstore; print({'rich', 'prometheus_client'} & set(sys.modules))"
    assert finish(site.start(sys.executable, "-c", code)).stdout == "set()\n"
