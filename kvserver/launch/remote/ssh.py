"""Starts agents through the system's `ssh`, and says why when that fails."""

import contextlib
import functools
import re
import shlex
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Mapping
from typing import IO

from kvserver.environment import allow_open_files
from kvserver.launch.cluster import LOCAL, Cluster
from kvserver.launch.host import Host, HostLost
from kvserver.launch.job import JobRequest
from kvserver.launch.processes import Children
from kvserver.launch.remote import channel
from kvserver.launch.remote.connection import AgentConnection
from kvserver.launch.remote.login import GREETING, NO_FOLDER, NO_PYTHON, Login, passed_variables
from kvserver.limits import KIB
from kvserver.wire.framing import BANNER

_CONNECT_S = 10
_LOGIN_S = 25.0
_EXIT_S = 1.0
_SSH_FAILED = 255
# Nobody could answer a prompt. A user's settings for interactive logins would be in the way.
_OPTIONS = ("BatchMode=yes", f"ConnectTimeout={_CONNECT_S}", "RemoteCommand=none", "ClearAllForwardings=yes")
_LAST_LINES = 2
_OWN_FILES, _HOST_FILES = 100, 4


class SshCluster(Cluster):
    def __init__(self, job: JobRequest, login: Login, chosen_variables: Mapping[str, str]) -> None:
        names = job.host_names
        allow_open_files(_OWN_FILES + _HOST_FILES * len(names), f"connecting to {len(names):,} hosts")
        self._login = login
        self._logins = Children()
        variables, hosts = passed_variables(chosen_variables), {}
        for name in names:
            # A machine often has no key to log in to itself.
            shell = () if name in (LOCAL, socket.gethostname()) else (*login.ssh, name)
            start = functools.partial(self._start_agent, name, shell, name in job.workers)
            hosts[name] = Host(name, start, variables, shell, functools.partial(_configured_name, shell))
        super().__init__(hosts)

    def __exit__(self, failure: object = None, *_: object) -> None:
        try:
            # After Ctrl-C, logins may still be under way. Agents also end when their ssh does.
            if failure is not KeyboardInterrupt:
                super().__exit__()
        finally:
            self._logins.close(0)

    def _start_agent(self, name: str, shell: tuple[str, ...], needs_folder: bool) -> AgentConnection:
        options = [word for option in _OPTIONS for word in ("-o", option)]
        command = [*shell[:-1], "-T", *options, name, "sh"] if shell else ["sh"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        # How the user came to this machine says nothing of how the job's hosts reach it.
        process = self._logins.start(command, {} if shell else {"SSH_CONNECTION": ""}, bufsize=0, **pipes)
        assert process.stdin and process.stdout and process.stderr  # noqa: PT018
        link, last_words = (
            channel.AgentChannel(process.stdout.fileno(), process.stdin.fileno()),
            _LastWords(process.stderr),
        )

        def hang_up(patience_s: float = _EXIT_S) -> str:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(patience_s)
            self._logins.end(process)
            link.stop_sending()
            for pipe in filter(None, (process.stdin, process.stdout)):
                pipe.close()
            return last_words.text()

        try:
            with contextlib.suppress(BrokenPipeError):
                link.write(self._login.script(needs_folder, channel.SILENCE_S))
            version = link.line_after(GREETING.encode(), _LOGIN_S)
        except TimeoutError:
            hang_up(0)
            raise HostLost(
                f"{name} did not finish the login in {_LOGIN_S:g} s. Try: {shlex.join(shell)}"
            ) from None
        except OSError:
            said = hang_up()
            raise HostLost(self._failure_text(name, shell, process.returncode, said)) from None
        if version != BANNER:
            hang_up(0)
            raise HostLost(
                f"{name} has another version, {version[:80].decode(errors='replace')}, and this machine has "
                f"{BANNER.decode()}. Install the same version on every machine."
            )
        return AgentConnection(name, link, channel.SILENCE_S, hang_up)

    def _failure_text(self, name: str, shell: tuple[str, ...], status: int, said: str) -> str:
        if status == NO_FOLDER:
            folder = self._login.folders[0]
            return f"{name} has no folder {folder}. Copy it there, or name another with --folder."
        if status == NO_PYTHON:
            python = self._login.pythons[0]
            return f"{name} has no {python}. Install kvserver there, and name its Python with --python."
        if status != _SSH_FAILED:
            return (
                f"cannot start kvserver on {name} ({said or f'status {status}'}). Install this version of it "
                "there, or name the Python that has it with --python."
            )
        if "Permission denied" in said or "Too many authentication failures" in said:
            cure = f"It refuses your key. Add that with `ssh-copy-id {name}`, or load it with `ssh-add`."
        elif "Host key verification failed" in said:
            cure = f"Run `{shlex.join(shell)}` once, to check and accept its host key."
        else:
            cure = f"Check that it is up, and that `{shlex.join(shell)}` works."
        return f"cannot log in to {name} ({said}). {cure}"


class _LastWords:
    """Keeps the last lines that a pipe brings."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._lines = deque[str](maxlen=_LAST_LINES)
        self._reader = threading.Thread(target=self._read, args=[pipe], daemon=True)
        self._reader.start()

    def text(self) -> str:
        self._reader.join(_EXIT_S)  # A shared connection's master process may keep the pipe open.
        return " ".join(self._lines.copy()).rstrip(".")

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            while line := pipe.readline(KIB):
                # Indented lines are those of a traceback, whose last line says it all.
                if line.strip() and not line.startswith((b" ", b"Traceback", b"Warning: Permanently added")):
                    self._lines.append(line.decode(errors="replace").strip())


def _configured_name(shell: tuple[str, ...]) -> str:
    """The name or address that ssh connects to, for which the user's name may be an alias."""
    if not shell:
        return ""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = [*shell[:-1], "-G", shell[-1]]
        settings = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_CONNECT_S
        ).stdout
        if found := re.search(rb"^hostname ([\w.:-]+)$", settings, re.MULTILINE):
            return found[1].decode()
    return ""
