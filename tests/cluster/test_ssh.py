"""`kvserver launch --hosts`, through a real sshd on each host."""

import json
import re
import signal
import sys
import time

import pytest

import kvserver
from kvserver.wire import framing
from tests.cluster.lab import await_line, needs_lab, python
from tests.jobs import HEARTBEAT_S, eventually, finish

pytestmark = needs_lab

THREE = "--hosts host1,host2 --server-hosts host3"
FOREVER = """
subprocess.Popen(["sleep", "600"])
kv = kvstore.create()
total()
say("running", os.environ["KV_TOKEN"])
while True:
    kv.barrier()
    time.sleep(0.1)
"""
# A launcher that gives up sooner on a silent host, and whose agents do too.
IMPATIENT = f"""
import sys, kvserver.cli, kvserver.launch.remote.channel as channel
channel.SILENCE_S = {HEARTBEAT_S}
sys.exit(kvserver.cli.main())
"""


def said(result):
    """What the workers said, each after its label's rank."""
    lines = re.findall(r"^\[rank (\d+)\] (\[.*)$", result.stdout, re.MULTILINE)
    return sorted([int(rank), *json.loads(text)] for rank, text in lines)


def start_impatient(lab, flags, script):
    return lab.start("python", "-c", IMPATIENT, "launch", *flags.split(), "--", *python(script))


def await_running(launcher, workers=2):
    return [json.loads(await_line(launcher.stdout, "running").partition(" ")[2][3:]) for _ in range(workers)]


def test_one_command_runs_a_job_with_our_folder_python_variables_and_arguments(lab):
    script = """
with kvstore.create() as kv:
    names = "LOCAL_RANK LOCAL_WORLD_SIZE WORLD_SIZE MASTER_ADDR GLOO_SOCKET_IFNAME CHOSEN SET NCCL_X PRIVATE"
    env = [os.environ.get(name) for name in names.split()]
    say(socket.gethostname(), total(), server_hosts(), env, os.getcwd(), sys.executable, sys.argv[1:])
    assert len(set(kv.all_gather_object(os.environ["KV_JOB_ID"]))) == 1
    kv.barrier()
print("no line end", end="", file=sys.stderr)
"""
    arguments = ["a b", "", "$(touch bad); `touch bad`", "'\"\\", "line\nbreak", "*", "é\udcff", "--hosts"]
    variables = {"CHOSEN": "it's $HOME", "NCCL_X": "1", "PRIVATE": "stays"}
    flags = f"{THREE} --workers 3 --env CHOSEN -x SET=a=b"
    result = lab.run("launch", flags, *python(script, *arguments), **variables)

    assert result.returncode == 0, result.stderr
    shared = ["3", "10.77.0.2", "eth0", "it's $HOME", "a=b", "1", None]
    assert said(result) == [
        [rank, host, [6], ["host3"], [*local, *shared], str(lab.folder), sys.executable, arguments]
        for rank, (host, local) in enumerate([("host1", "02"), ("host1", "12"), ("host2", "01")])
    ]
    assert "[rank 2] no line end\n" in result.stderr
    assert "name the workers' hosts in --server-hosts too" in result.stderr
    assert not lab.processes()


def test_a_host_file_puts_a_server_on_each_host_and_two_open_ports_are_enough(lab):
    (lab.folder / "hosts").write_text("host0 slots=1\nalias slots=2\nroot@host2\n")
    lab.configure_ssh("alias", "HostName host1")
    for name in lab.hosts:
        lab.accept_only(name, "22, 7000, 7001")
    lab.name_itself_loopback("host2")
    script = "kv = kvstore.create(); say(socket.gethostname(), total(), sorted(server_hosts())); kv.barrier()"
    result = lab.run("launch", "--hostfile hosts --port 7000", *python(script))

    assert result.returncode == 0, result.stderr
    servers = ["host0", "host1", "host2"]
    assert said(result) == [[rank, f"host{host}", [10], servers] for rank, host in enumerate("0112")]


def test_a_job_is_restarted_after_a_worker_is_killed_and_after_a_connection_is(lab):
    script = """
with kvstore.create() as kv:
    total()
    if (life, rank) == (0, 1):
        os.kill(os.getpid(), signal.SIGKILL)
    kv.barrier()
    if life == 1:
        print("running", os.environ["KV_JOB_ID"])
        time.sleep(600)
    say(life, total(), os.environ["KV_JOB_ID"])
"""
    launcher = lab.kv("launch", f"{THREE} --max-restarts 2", *python(script))
    earlier_id = await_line(launcher.stdout, "running").split()[-1]
    (ssh,) = (one for one in lab.processes("host0") if one.cmdline()[-2:] == ["host3", "sh"])
    ssh.kill()
    result = finish(launcher)

    assert result.returncode == 0, result.stderr
    assert [seen[:3] for seen in said(result)] == [[0, 2, [3]], [1, 2, [3]]]
    assert said(result)[0][3] != earlier_id
    assert "the job failed: rank 1 was killed by signal 9 on host2" in result.stderr
    assert "the job failed: server 0 was lost with host3" in result.stderr
    assert not lab.processes()


def test_an_elastic_job_that_loses_its_only_coordinator_restarts_on_the_hosts_that_are_left(lab):
    script = """
with kvstore.create() as kv:
    print("running")
    time.sleep(0 if life else 600)
    say(total(), server_hosts())
    kv.barrier()
"""
    launcher = lab.kv("launch", "--hosts host1,host2 --workers 1:2 --max-restarts 1", *python(script))
    await_line(launcher.stdout, "running")
    lab.accept_only("host1", "1")
    next(one for one in lab.processes("host0") if one.cmdline()[-2:] == ["host1", "sh"]).kill()
    result = finish(launcher)
    assert (result.returncode, said(result)) == (0, [[0, [1], ["host2"]]]), result.stderr
    assert "the job starts without host1" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda one: one.name)
def test_nothing_is_left_after_a_signal_and_no_command_line_had_a_secret(lab, number):
    launcher = lab.kv("launch", f"{THREE} --env SECRET", *python(FOREVER), SECRET="hunter2")
    (_, token), _ = await_running(launcher)
    assert all(lab.processes(name) for name in lab.hosts)
    words = " ".join(word for one in lab.processes() for word in one.cmdline())
    assert token not in words
    assert "hunter2" not in words
    if number == signal.SIGINT:
        command = await_line(launcher.stderr, "to watch it").partition("to watch it: ")[2]
        assert finish(lab.start("sh", "-c", command)).stdout.count("running, 1 key") == 1

    launcher.send_signal(number)
    assert finish(launcher).returncode == (-number if number == signal.SIGKILL else 128 + number)
    lab.assert_nothing_is_left()


def test_nothing_is_left_after_the_launchers_cable_is_pulled(lab):
    launcher = start_impatient(lab, THREE, FOREVER)
    await_running(launcher)
    lab.unplug("host0")
    result = finish(launcher)
    assert result.returncode
    assert f"lost the connection to host1: it was silent for {HEARTBEAT_S} s" in result.stderr
    lab.assert_nothing_is_left()


def test_an_elastic_job_with_replicas_replaces_what_dies_and_outlives_a_whole_host(lab):
    script = f"""
def is_whole():
    now = status()
    return len(now["servers"]) == kv.num_workers == 3 and not now["unprotected_bytes"] and now["failovers"]
with kvstore.create(heartbeat_timeout={HEARTBEAT_S}) as kv:
    kv.enter()
    if not life:
        kv.init("w", numpy.arange(500_000.0))
        kv.barrier()
    if (life, rank) == (0, 1):
        server = next(one for one in status()["servers"] if one["process"].endswith("host2"))
        os.kill(int(server["process"].split()[1]), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    was_whole = False
    while not kv.broadcast_object(os.path.exists("finish")):
        total()
        kv.next_step()
        if rank == 0 and not was_whole and (was_whole := is_whole()):
            print("whole")
        time.sleep(0.05)
    say(kv.num_workers, life > 0, kv.pull("w").tolist() == list(range(500_000)))
"""
    flags = "--hosts host1,host2,host3 --workers 2:3 --replicas 2 --max-restarts 5"
    launcher = start_impatient(lab, flags, script)
    await_line(launcher.stdout, "whole")
    lab.unplug("host3")
    for _ in range(2):
        await_line(launcher.stderr, "was lost with host3, and is not replaced (host3 cannot be reached)")
    (lab.folder / "finish").touch()
    result = finish(launcher)

    assert result.returncode == 0, result.stderr
    assert said(result) == [[0, 2, False, True], [1, 2, True, True]]
    lab.assert_nothing_is_left()


def test_a_detached_job_outlives_the_laptop_restarts_and_stops_as_it_says(lab):
    lab.accept_only("host3", "22, 7000, 7001")
    script = f"""
while not os.path.exists("unplugged"):
    time.sleep(0.02)
if not life:
    sys.exit(3)
{FOREVER}"""
    result = lab.run("launch", f"{THREE} --detach --max-restarts 1 --port 7000", *python(script))
    assert result.returncode == 0, result.stderr
    assert not lab.processes("host0")
    commands = dict(re.findall(r"^To (\w+) .*?: (.*)$", result.stdout, re.MULTILINE))
    (log,) = lab.folder.glob("kvserver-*.log")
    assert commands["watch"] == f"ssh host3 'tail -f {log}'"

    lab.unplug("host0")
    (lab.folder / "unplugged").touch()
    eventually(lambda: len(re.findall(r'\[rank [01]\] \["running"', log.read_text())) == 2, "it restarts")
    lab.laptop.shell("ip link set eth0 up")
    assert "running, 1 key" in finish(lab.start("sh", "-c", commands["see"])).stdout
    assert finish(lab.start("sh", "-c", commands["stop"])).returncode == 0
    lab.assert_nothing_is_left()
    assert log.read_text().endswith("the job has ended, with status 143\n")


def test_a_detached_job_that_cannot_start_says_so_here(lab):
    result = lab.run("launch", "--hosts host1 --detach", "./no-such-command")
    assert result.returncode == 1
    assert "on host1: cannot run './no-such-command'" in result.stderr
    lab.assert_nothing_is_left()


def test_every_host_that_cannot_be_used_is_named_at_once_with_its_cure(make_lab):
    lab = make_lab(6)
    lab.unplug("host1")
    lab.replace_file("host2", lab.folder / "ssh/user.pub", (lab.folder / "ssh/stranger.pub").read_text())
    lab.configure_ssh("host3", "UserKnownHostsFile /dev/null")
    lab.replace_file("host4", kvserver.__file__, "__version__ = '0.0.9'")
    lab.replace_file("host5", framing.__file__, "raise ModuleNotFoundError('No module named kvserver')")
    began_s = time.monotonic()
    result = lab.run("launch", "--hosts host1,host2,host3,host4,host5,host6", "touch", "started")

    assert time.monotonic() - began_s < 30
    assert result.returncode == 1
    for words in (
        "cannot log in to host1 .*No route to host.*Check that it is up",
        "cannot log in to host2 .*Permission denied.*ssh-copy-id host2",
        "cannot log in to host3 .*Host key verification failed.*Run `ssh host3` once",
        "host4 has another version, kvserver 0.0.9",
        "cannot start kvserver on host5 .*No module named kvserver.*--python",
        "the job cannot start without host1, host2, host3 and 2 more",
    ):
        assert re.search(words, result.stderr), result.stderr
    assert not (lab.folder / "started").exists()
    assert not lab.processes()


def test_the_folder_is_looked_for_in_the_other_home_and_a_missing_one_is_named(lab):
    (lab.folder / "laptop/project").mkdir(parents=True)
    (lab.folder / "ssh/project").mkdir()
    lab.hosts["host1"].shell(f"mount -t tmpfs tmpfs {lab.folder}/laptop")

    def launch(flags):
        command = f"cd ~/project && exec python -m kvserver launch --hosts host1 {flags} -- pwd"
        return finish(lab.start("sh", "-c", command, HOME=str(lab.folder / "laptop")))

    assert launch("").stdout == f"[rank 0] {lab.folder}/ssh/project\n"
    assert "host1 has no folder /absent. Copy it there" in launch("--folder /absent").stderr
    assert "host1 has no /absent/python. Install" in launch("--python /absent/python").stderr


@pytest.mark.parametrize(
    ("forwarded", "servers"), [("22", ["host1", "host3"]), ("1-65535", ["host2", "host1", "host3"])]
)
def test_a_host_behind_nat_trains_and_serves_only_if_its_public_address_leads_to_it(
    make_lab, forwarded, servers
):
    lab = make_lab(4)
    lab.hide_behind_nat("host2", "host4", forwarded)
    script = "kv = kvstore.create(); say(total(), server_hosts()); kv.barrier()"
    result = lab.run("launch", "--hosts host2,host1,host3", *python(script))

    assert result.returncode == 0, result.stderr
    for _, total, (first, *others) in said(result):
        assert (total, [first, *sorted(others)]) == ([6], servers)
    assert len(said(result)) == 3
    assert bool(re.search("host2 will train, but run no server.*behind NAT", result.stderr)) == (
        forwarded == "22"
    )


def test_a_server_host_with_a_closed_port_is_named_before_anything_starts(lab):
    lab.accept_only("host3", "22, 7000")
    result = lab.run("launch", f"{THREE} --port 7000", "touch", "started")
    assert result.returncode == 1
    assert "host1 and host2 cannot connect to host3 at 10.77.0.4:7001 on eth0" in result.stderr
    assert "Open TCP port 7001" in result.stderr
    assert not (lab.folder / "started").exists()


def test_a_path_that_fails_for_one_host_alone_points_to_that_host(lab):
    lab.hosts["host2"].shell("ip route add unreachable 10.77.0.4")
    result = lab.run("launch", THREE, "true")
    assert result.returncode == 1
    assert re.search("host2 cannot connect to host3 .*Other hosts can.* rules of host2", result.stderr)


def test_output_that_nobody_reads_holds_up_the_workers_and_none_is_lost(lab):
    script = "for line in range(50_000): print(line, 'x' * 100)\nopen('done', 'w')"
    launcher = lab.kv("launch", "--hosts host1", *python(script))
    first = launcher.stdout.readline().decode()
    time.sleep(1.5)
    assert not (lab.folder / "done").exists()
    result = finish(launcher)
    assert result.returncode == 0, result.stderr
    assert (first + result.stdout).splitlines() == [f"[rank 0] {line} {'x' * 100}" for line in range(50_000)]
