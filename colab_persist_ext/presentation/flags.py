"""The flags that magics and commands share, and what their values mean.

Each is declared once, and so is the list that a magic and the command of the same name both take.
To give both a new flag, add it to their list here.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, TypeAlias

from colab_persist_ext.datasets.planning import CACHE_GIB, RESERVE_GIB
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.manager.arguments import parse_duration
from colab_persist_ext.providers.hardware import CPU, GPUS, TPUS, Hardware


class Flag:
    """A flag or a positional argument. It takes what argparse's `add_argument` takes."""

    def __init__(self, *names: str, **details: Any) -> None:
        self.names, self.details = names, details


class OneOf:
    """Flags of which at most one may be given."""

    def __init__(self, *choices: Flag) -> None:
        self.choices = choices


Flags: TypeAlias = Flag | OneOf | tuple["Flags", ...]


def add_flags(parser: ArgumentParser, flags: Flags) -> None:
    if isinstance(flags, Flag):
        parser.add_argument(*flags.names, **flags.details)
    elif isinstance(flags, OneOf):
        group = parser.add_mutually_exclusive_group()
        for flag in flags.choices:
            group.add_argument(*flag.names, **flag.details)
    else:
        for inner in flags:
            add_flags(parser, inner)


def switch(name: str, help: str) -> Flag:
    """A flag that takes no value."""
    return Flag(name, action="store_true", help=help)


def repeated(name: str, metavar: str, help: str) -> Flag:
    """A flag that may be given several times. Its values arrive as a list."""
    return Flag(name, action="append", default=[], metavar=metavar, help=help)


def name_list(name: str, metavar: str = "a,b", **details: Any) -> Flag:
    """A flag that takes names, joined by commas or given one at a time."""

    def names(text: str) -> list[str]:
        return [part.strip() for part in text.split(",") if part.strip()]

    return Flag(name, type=names, action="extend", default=[], metavar=metavar, **details)


PROJECT = Flag("-p", "--project", help="the project's name")
RUNTIME = Flag("-r", "--runtime", help="the runtime's name")
HARDWARE = (
    OneOf(
        Flag("--gpu", metavar="|".join(GPUS)),
        Flag("--tpu", metavar="|".join(TPUS)),
        switch("--cpu", "no accelerator"),
    ),
    Flag("--wait", metavar="10m", help="keep asking this long if it is out of stock"),
    switch("--high-mem", "more RAM, where Colab offers a choice"),
)
SECRETS = name_list("--secret", "NAME", help="environment variables to pass on, masked")
SOURCE = Flag("--source", metavar="DIR", help="a local folder to mirror into the workspace first")
RETRIES = Flag("--retries", type=int, metavar="N", help="go on after a reclaim, this often")
DETACH = switch("--detach", "return once the job has begun")
KEEP = switch("--keep", "leave the runtime up afterwards")
AT = Flag("--at", metavar="ID", help="read this checkpoint")
FORCE = Flag(
    "--force",
    dest="overwrite",
    action="store_const",
    const="always",
    default="older",
    help="replace files even if they are newer",
)
FOLLOW = switch("--follow", "show its log until it ends")
CANCEL = switch("--cancel", "end it and its child processes")
TO = Flag("--to", metavar="DIR", help="a new or empty folder on this computer")
REPLACE = switch("--replace", "save the workspace as it is, then roll it back")
SCRIPT = Flag("script", metavar="SCRIPT", help="or a notebook; a script's own arguments follow --")

# What every kind of remote work takes: cells, scripts, sweeps and the Jupyter kernel.
WORK = (HARDWARE, PROJECT, RUNTIME, SECRETS)

# From here on, each is named after the magic and the command that take it.
RUN = (
    WORK,
    SOURCE,
    repeated("--param", "K=V", "set a notebook's parameter"),
    repeated("--fetch", "GLOB", "files to bring back"),
    Flag("--timeout", type=float, metavar="S", help="end the work after this long"),
    RETRIES,
    DETACH,
)
SWEEP = (
    WORK,
    SOURCE,
    repeated("--grid", "K=V1,V2", "a parameter's values"),
    Flag("--parallel", type=int, default=1, metavar="N", help="trials at once on a runtime"),
    Flag("--runtimes", type=int, default=1, metavar="N", help="runtimes to spread them over"),
    switch("--again", "also run the trials that have finished"),
    Flag("--timeout", type=float, metavar="S", help="end a trial after this long"),
    RETRIES,
    KEEP,
    DETACH,
    SCRIPT,
)
JOB = Flag("id", nargs="?", metavar="ID")
RESUME = (JOB, RETRIES)
START = (HARDWARE, RUNTIME)
RESTART = (PROJECT, RUNTIME, switch("--fresh", "without its variables"))
STOP = (RUNTIME, switch("--discard", "lose whatever is not yet saved"))
FORWARD = (RUNTIME, Flag("port", type=int, metavar="PORT"))
SAVE = (RUNTIME, Flag("-m", "--message", default="", metavar="TEXT"))
CHECKPOINTS = (
    PROJECT,
    RUNTIME,
    switch("--verify", "read everything back, and name what is damaged"),
    switch("--prune", "thin old timed checkpoints now"),
)
RESTORE = (
    PROJECT,
    RUNTIME,
    Flag("snapshot", nargs="?", default="latest", metavar="ID", help="an id, or its start"),
)
LS = (
    PROJECT,
    RUNTIME,
    AT,
    Flag("path", nargs="?", default="", metavar="PATH", help="a folder, or a quoted glob"),
)
GET = (
    PROJECT,
    RUNTIME,
    AT,
    FORCE,
    Flag("remote", metavar="REMOTE", help="a file, a folder, or a quoted glob"),
    Flag("local", nargs="?", metavar="LOCAL"),
)
PUT = (PROJECT, RUNTIME, FORCE)
USAGE = Flag("--since", default="7d", metavar="7d")
LOGIN = Flag("--client-file", metavar="FILE", help="your own OAuth client")
MCP = repeated("--root", "DIR", "where agents may read and write (default: the working directory)")
PLAN = (
    Flag("manifest", metavar="MANIFEST"),
    Flag("--cache-gib", type=float, default=CACHE_GIB, metavar="N"),
    Flag("--reserve-gib", type=float, default=RESERVE_GIB, metavar="N"),
)


def where_of(options: Namespace) -> dict[str, Any]:
    """The project and the runtime, as arguments for a call of the manager."""
    return {"project": options.project, "runtime": options.runtime}


def hardware_of(options: Namespace, configured: str) -> Hardware | None:
    """The hardware asked for, if any. `--high-mem` alone applies to the `configured` one."""
    if options.gpu is not None:
        return Hardware.parse(options.gpu, options.high_mem, GPUS)
    if options.tpu is not None:
        return Hardware.parse(options.tpu, options.high_mem, TPUS)
    if options.cpu or options.high_mem:
        return Hardware.parse(CPU if options.cpu else configured, options.high_mem)
    return None


def wait_of(options: Namespace) -> float:
    return parse_duration(options.wait) if options.wait else 0


def retries_of(options: Namespace) -> int | None:
    """For a setting that is kept for later work, which would refuse it only then."""
    retries: int | None = options.retries
    if (retries or 0) < 0:
        raise InvalidRequestError("--retries must be 0 or more.")
    return retries


def parameters_of(options: Namespace) -> dict[str, str]:
    if bare := [text for text in options.param if "=" not in text]:
        raise InvalidRequestError(
            f"--param {bare[0]} has no value. Write it as in --param lr=1e-4."
        )
    return {name.strip(): value for name, value in (text.split("=", 1) for text in options.param)}


def run_of(options: Namespace) -> dict[str, Any]:
    """The arguments that cells and scripts take from `RUN` in the same way in both front ends."""
    same = ("project", "runtime", "source", "timeout", "fetch")
    return {name: getattr(options, name) for name in same} | {"secrets": options.secret}


def sweep_of(options: Namespace) -> dict[str, Any]:
    """The arguments for `SessionManager.sweep` that both front ends pass on in the same way."""
    grid: dict[str, list[str]] = {}
    for text in options.grid:
        name, _, values = text.partition("=")
        grid.setdefault(name.strip(), []).extend(filter(None, map(str.strip, values.split(","))))
    same = ("arguments", "parallel", "runtimes", "again", "timeout", "source", "runtime")
    return {name: getattr(options, name) for name in same} | {
        "grid": grid,
        "stop": not options.keep,
        "follow": not options.detach,
        "retries": options.retries or 0,
        "secrets": options.secret,
    }


def near_flag(word: str, flags: Iterable[str]) -> str | None:
    """A "did you mean" for an unknown flag that is close to one of `flags`."""
    flag = word.partition("=")[0]
    near = get_close_matches(flag.lower(), list(flags), 1, 0.8) if flag.startswith("-") else []
    return f"There is no {flag}. Did you mean {near[0]}?" if near else None
