"""Run a training script unchanged, with kvstore wherever it builds torch's DistributedDataParallel.

  torchrun --nproc-per-node 8 -m kvstore run train.py --lr 3e-4
  torchrun --nproc-per-node 8 -m kvstore run --approximate-clipping -m package.train
  kvstore run accelerate launch train.py

Our flags come before the script. Each can also be set by a variable, such as KV_DILOCO=20.
"""

import argparse
import os
import shutil
import sys

from kvserver.errors import Mismatch
from kvstore.integrations import options
from kvstore.takeover import activation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--compression", metavar="TYPE", help="compress what is sent, as in bf16 or qbit,bits=8")
    add(
        "--approximate-clipping",
        action="store_const",
        const=True,
        help="clip by an estimate within 1%% of the norm, and never wait for it",
    )
    add(
        "--diloco",
        metavar="STEPS",
        help="train alone and merge the models every so many steps, as in 20 or sync_every=20,fragments=2",
    )
    add(
        "--per-parameter",
        action="store_const",
        const=True,
        help="declare that the optimizer updates each parameter by itself, so that it can step lazily",
    )
    add("-m", dest="is_module", action="store_true", help="the program is a module, as for python -m")
    add("program", nargs=argparse.REMAINDER, help="a script, a module or a command, and its arguments")


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    """Replace this process with the program, so that its arguments, signals and exit status are its own."""
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        parser.error("name a script, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's -E, -I and -S would keep kvstore out of the program")
    try:
        options.write(**{name: getattr(args, name) for name in options.NAMES})
    except Mismatch as error:
        parser.error(str(error))
    activation.pass_on_to_children()
    name = program[0]
    if not (args.is_module or name.endswith(".py")) and (command := _command(name)):
        os.execv(command, program)
    os.execv(sys.executable, [sys.executable, *_python_flags(), *["-m"] * args.is_module, *program])


def _command(name: str) -> str | None:
    """The executable that this names. One beside this Python comes first, since it has kvstore."""
    if os.path.exists(name) and os.sep not in name:
        return None
    return shutil.which(name, path=os.path.dirname(sys.executable)) or shutil.which(name)


def _python_flags() -> list[str]:
    """Those that this Python was started with, such as the -u of torchrun."""
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if flags and flags[-1].startswith("-") and flags[-1].endswith("m"):
        flags[-1] = flags[-1].removesuffix("m")
    return [flag for flag in flags if flag != "-"]
