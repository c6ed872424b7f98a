"""The script that a remote shell runs: it finds the folder and the Python, and starts the agent.

It travels on standard input, so it is on no command line, and the user's login shell does not parse it.
"""

import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

GREETING = "kvserver-agent "
NO_FOLDER, NO_PYTHON = 96, 97
"""The script's exit statuses."""

_PASSED_PREFIXES = ("KV_", "PYTHON", "TORCH_", "PYTORCH_", "NCCL_", "GLOO_", "OMP_")
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
_ENVIRONMENT_NAMES = ("VIRTUAL_ENV", "CONDA_PREFIX")
# Every version has the banner, so even one without an agent can say which it is.
_AGENT = (
    "from kvserver.wire.framing import BANNER; print({greeting!r} + BANNER.decode(), flush=True); "
    "from kvserver.launch.remote.agent import serve_login; serve_login({silence_s})"
)


class Login(NamedTuple):
    """The user's choices. Empty ones follow the launcher's own."""

    ssh: tuple[str, ...] = ("ssh",)
    folder: str = ""
    python: str = ""

    @property
    def folders(self) -> list[str]:
        """Those to try, in order."""
        if self.folder:
            return list(_here_or_in_home(self.folder))
        # The shell's name for the folder may be a link, which can lead elsewhere on another host.
        named = os.environ.get("PWD", "")
        is_same = os.path.isdir(named) and os.path.samefile(named, ".")
        return list(dict.fromkeys([*_here_or_in_home(named if is_same else os.getcwd()), os.getcwd()]))

    @property
    def pythons(self) -> list[str]:
        return (
            list(_here_or_in_home(self.python))
            if self.python
            else [*_here_or_in_home(sys.executable), "python3"]
        )

    def script(self, needs_folder: bool, silence_s: float) -> bytes:
        enter = " || ".join(f"cd -- {_quoted(folder)} 2>/dev/null" for folder in self.folders)
        lines = [f"{enter} || {f'exit {NO_FOLDER}' if needs_folder else 'true'}"]
        for name in () if self.python else (*_SEARCH_PATHS, *_ENVIRONMENT_NAMES):
            if value := os.environ.get(name):
                own = f'"${{{name}:+:${name}}}"' * (name in _SEARCH_PATHS)
                lines.append(f"export {name}={shlex.quote(value)}{own}")
        agent = shlex.quote(_AGENT.format(greeting=GREETING, silence_s=silence_s))
        lines += [
            f"for python in {' '.join(map(_quoted, self.pythons))}; do",
            'python=$(command -v "$python") && [ -x "$python" ] &&',
            f'PATH="${{python%/*}}:$PATH" exec "$python" -c {agent}',
            f"done; exit {NO_PYTHON}",
        ]
        # The braces make the shell read all of it first, and leave what follows to the agent.
        return os.fsencode("{\n" + "\n".join(lines) + "\n}\n")


def passed_variables(chosen: Mapping[str, str]) -> dict[str, str]:
    """Those of the launcher's variables that configure us, Python or torch, and those that the user chose."""
    names = (name for name in os.environ if name.startswith(_PASSED_PREFIXES))
    return {name: os.environ[name] for name in names if name not in (*_SEARCH_PATHS, "PYTHONHOME")} | dict(
        chosen
    )


def _here_or_in_home(path: str) -> Iterator[str]:
    """A path and, if it is in our home folder, the same place in the home folder on the other host."""
    yield path
    if Path(path).is_relative_to(home := os.path.expanduser("~")) and home != "/":
        yield str("~" / Path(path).relative_to(home))


def _quoted(path: str) -> str:
    in_home = path == "~" or path.startswith("~/")
    return f'"$HOME"/{shlex.quote(path[2:])}' if in_home else shlex.quote(path)
