"""Every command and option."""

from __future__ import annotations

from argparse import Action, ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from colab_persist_ext.cli import datasets, files, jobs, kernels, projects, runtimes, setup, streams
from colab_persist_ext.cli.terminal import Answer, Terminal
from colab_persist_ext.datasets.planning import CACHE_GIB, RESERVE_GIB
from colab_persist_ext.presentation.options import add_grid, add_hardware, add_parameters, near_flag

if TYPE_CHECKING:
    from colab_persist_ext.manager.session import SessionManager

Command = Callable[[Namespace, "SessionManager", Terminal], Answer]


def parse(arguments: Sequence[str]) -> Namespace:
    ours, theirs = list(arguments), []
    # argparse would drop a second "--", a script's own.
    if ours[:1] in (["run"], ["shell"], ["sweep"]) and "--" in ours:
        cut = ours.index("--")
        ours, theirs = ours[:cut], ours[cut + 1 :]
    commands = _Commands()
    for add in (
        _add_jobs,
        _add_runtimes,
        _add_checkpoints,
        _add_projects,
        _add_files,
        _add_kernels,
        _add_setup,
        _add_datasets,
    ):
        add(commands)
    is_action = ours[:1] == ["projects"] and {"copy", "remove", "import"} & set(ours[2:])
    for word in ours[bool(is_action) :][:1]:  # Before an action, argparse would drop it.
        if word.startswith(("--provider", "--json", "-v", "--verbose")):
            commands.parser.error(f"{word} goes after the command, as in: status --json")
    options, unknown = commands.parser.parse_known_args(ours)
    if unknown:
        if hint := near_flag(unknown[0], options.flags):
            commands.parser.exit(2, f"Error: {hint}\n")
        hint = " Put the script's own arguments after --." if options.command is jobs.run else ""
        commands.parser.error(f"unknown arguments: {' '.join(unknown)}.{hint}")
    options.arguments = theirs
    return options


class _ShowVersion(Action):
    """argparse's own wants the version beforehand, and every command would wait for that."""

    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from colab_persist_ext.about import version

        print(version())
        parser.exit()


class _Commands:
    def __init__(self) -> None:
        self.parser = ArgumentParser(
            prog="colab-persist",
            description="Run work on Colab, keep it in checkpoints, and release the runtime.",
        )
        self.parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the release")
        self._commands = self.parser.add_subparsers(metavar="COMMAND", required=True)

    def add_group(self, name: str, summary: str) -> Any:
        parser = self._commands.add_parser(name, help=summary, description=summary)
        return parser.add_subparsers(metavar="ACTION", required=True)

    def add(
        self,
        command: Command,
        *,
        project: bool = False,
        runtime: bool = False,
        json: bool = True,
        group: Any = None,
    ) -> ArgumentParser:
        """A command takes its name and its help from its function."""
        name, summary = command.__name__.replace("_", "-"), command.__doc__
        name = name.partition("-")[2] if group else name
        parser = (group or self._commands).add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        parser.set_defaults(command=command, json=False, flags=parser._option_string_actions)
        parser.add_argument("--provider", help="colab, or local to rehearse on this computer")
        parser.add_argument("-v", "--verbose", action="store_true", help="show the log")
        if json:
            parser.add_argument("--json", action="store_true", help="print the result as JSON")
        if project:
            parser.add_argument("-p", "--project", help="the project (default: the configured one)")
        if runtime:
            parser.add_argument("-r", "--runtime", default="default", help="the runtime's name")
        return parser


def _add_secrets(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--secret", metavar="NAME", action="append", default=[], help="pass on a variable, masked"
    )


def _add_projects(commands: _Commands) -> None:
    group = commands.add(projects.projects).add_subparsers(metavar="ACTION")
    copy = commands.add(projects.projects_copy, group=group)
    copy.add_argument("source", metavar="A")
    copy.add_argument("name", metavar="B")
    copy.add_argument("--at", metavar="ID", default="latest", help="default: the newest")
    remove = commands.add(projects.projects_remove, group=group)
    remove.add_argument("name", metavar="A")
    remove.add_argument("--yes", action="store_true", help="do not ask")
    imports = commands.add(projects.projects_import, project=True, group=group)
    imports.add_argument("folder", metavar="DIR", type=Path)
    commands.add(projects.usage).add_argument("--since", metavar="7d", default="7d")


def _add_files(commands: _Commands) -> None:
    ls, get, put = (
        commands.add(c, project=True, runtime=True) for c in (files.ls, files.get, files.put)
    )
    ls.add_argument(
        "path", metavar="PATH", nargs="?", default="", help="a folder, or a quoted glob"
    )
    get.add_argument("remote", metavar="REMOTE", help="a file, a folder, or a quoted glob")
    get.add_argument("local", metavar="LOCAL", nargs="?")
    put.usage = "%(prog)s [options] LOCAL... [REMOTE]"
    put.add_argument("paths", metavar="PATH", nargs="+")
    for parser in (ls, get):
        parser.add_argument("--at", metavar="ID", help="read this checkpoint")
    for parser in (get, put):
        parser.add_argument("--force", action="store_true", help="replace newer files too")

    shell = commands.add(streams.shell, project=True, runtime=True, json=False)
    shell.usage = "%(prog)s [options] [-- COMMAND]"
    forward = commands.add(streams.forward, runtime=True, json=False)
    forward.add_argument("port", metavar="PORT", type=int)


def _add_kernels(commands: _Commands) -> None:
    group = commands.add_group("kernel", "Add or remove a Jupyter kernel whose cells run on Colab.")
    install = commands.add(kernels.kernel_install, project=True, runtime=True, group=group)
    add_hardware(install)
    _add_secrets(install)
    commands.add(kernels.kernel_remove, group=group).add_argument("name", metavar="NAME")


def _add_jobs(commands: _Commands) -> None:
    run = commands.add(jobs.run, project=True, runtime=True)
    run.usage = "%(prog)s [options] SCRIPT [-- ARGS]"
    run.add_argument("script", metavar="SCRIPT", type=Path, help="a Python file or a notebook")
    run.add_argument("-o", "--output", metavar="OUT", type=Path, help="a notebook's executed copy")
    add_parameters(run)
    run.add_argument(
        "--fetch", metavar="GLOB", action="append", default=[], help="files to bring back"
    )
    add_hardware(run)
    run.add_argument("--source", metavar="DIR", type=Path, help="send this folder first")
    _add_secrets(run)
    run.add_argument("--timeout", metavar="S", type=float, help="end the job after this long")
    run.add_argument("--checkpoint-seconds", metavar="S", type=float, help="time between saves")
    run.add_argument(
        "--retries", metavar="N", type=int, default=0, help="start again if the runtime is lost"
    )
    run.add_argument("--keep", action="store_true", help="leave the runtime up afterwards")
    run.add_argument("--detach", action="store_true", help="return once the job has begun")

    sweep = commands.add(jobs.sweep, project=True, runtime=True)
    sweep.usage = "%(prog)s --grid K=V1,V2 [options] SCRIPT [-- ARGS]"
    sweep.add_argument("script", metavar="SCRIPT", type=Path, help="a Python file or a notebook")
    sweep.add_argument("--source", metavar="DIR", type=Path, help="send this folder first")
    for add in (add_grid, add_hardware, _add_secrets):
        add(sweep)

    job = commands.add(jobs.job)
    job.add_argument("id", metavar="ID", nargs="?")
    action = job.add_mutually_exclusive_group()
    action.add_argument("--follow", action="store_true", help="show its log until it ends")
    action.add_argument("--cancel", action="store_true", help="end it and its child processes")


def _add_runtimes(commands: _Commands) -> None:
    add_hardware(commands.add(runtimes.start, runtime=True))
    commands.add(runtimes.status, project=True)
    commands.add(runtimes.mount, runtime=True)
    restart = commands.add(runtimes.restart, project=True, runtime=True)
    restart.add_argument("--fresh", action="store_true", help="without its variables")
    stop = commands.add(runtimes.stop, runtime=True)
    stop.add_argument("--discard", action="store_true", help="lose what is not yet saved")


def _add_checkpoints(commands: _Commands) -> None:
    save = commands.add(runtimes.save, project=True, runtime=True)
    save.add_argument("-m", "--message", metavar="TEXT", default="")
    save.add_argument("--from", dest="folder", metavar="DIR", type=Path, help="a local folder")

    checkpoints = commands.add(runtimes.checkpoints, project=True, runtime=True)
    checkpoints.add_argument("--verify", action="store_true", help="read every one back")
    checkpoints.add_argument("--prune", action="store_true", help="thin the older ones")

    restore = commands.add(runtimes.restore, project=True, runtime=True)
    restore.add_argument("snapshot", metavar="ID", nargs="?", default="latest")
    where = restore.add_mutually_exclusive_group()
    where.add_argument("--to", metavar="DIR", type=Path, help="a new or empty local folder")
    where.add_argument("--replace", action="store_true", help="save the present, then roll back")

    for parser in (save, checkpoints, restore):
        parser.add_argument("--store", metavar="FOLDER", help="use this store, and no runtime")


def _add_setup(commands: _Commands) -> None:
    login = commands.add(setup.login, json=False)
    login.add_argument("--client-file", metavar="FILE", type=Path, help="your own OAuth client")
    doctor = commands.add(setup.doctor)
    doctor.add_argument("--live", action="store_true", help="also try it all on a CPU runtime")
    doctor.add_argument("--report", action="store_true", help="add the logs, for a bug report")
    doctor.add_argument(
        "--unwatched",
        metavar="MINUTES",
        type=float,
        nargs="?",
        const=45,
        help="with --live, see if a job keeps its runtime this long with no client (default: 45)",
    )
    mcp = commands.add(setup.mcp, json=False)
    mcp.add_argument(
        "--root",
        metavar="DIR",
        type=Path,
        action="append",
        default=[],
        help="a folder that agents may read and write (default: the working directory)",
    )


def _add_datasets(commands: _Commands) -> None:
    plan = commands.add(datasets.dataset_plan)
    plan.add_argument("manifest", metavar="MANIFEST", type=Path)
    plan.add_argument("--cache-gib", metavar="N", type=float, default=CACHE_GIB)
    plan.add_argument("--reserve-gib", metavar="N", type=float, default=RESERVE_GIB)

    manifest = commands.add(datasets.dataset_manifest)
    manifest.add_argument("folder", metavar="DIR", type=Path)
    manifest.add_argument("-o", "--output", metavar="FILE", type=Path, help="default: NAME.json")
    manifest.add_argument("--name", help="default: the folder's")
    manifest.add_argument("--version", default="1")

    upload = commands.add(datasets.dataset_upload)
    upload.add_argument("manifest", metavar="MANIFEST", type=Path)
    upload.add_argument("folder", metavar="DIR", type=Path)
    upload.add_argument("--name", help="default: the manifest's")
