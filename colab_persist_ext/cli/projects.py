"""The commands for whole projects, and for what they have cost."""

import sys
from argparse import Namespace
from pathlib import Path

from colab_persist_ext.cli.command import Manager, command
from colab_persist_ext.cli.terminal import Answer, Terminal
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.manager.arguments import parse_duration
from colab_persist_ext.presentation import flags
from colab_persist_ext.presentation.flags import Flag, switch
from colab_persist_ext.presentation.tables import projects_table, spending_table


@command("projects")
def projects(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """List projects, or copy, remove or import one."""
    found = manager.projects(listener=terminal.listen)
    return Answer(found, projects_table(found).text)


@command(
    "projects copy",
    Flag("source", metavar="A"),
    Flag("name", metavar="B", nargs="?", help="default: A, in the other store"),
    Flag("--at", metavar="ID", default="latest", help="default: the newest"),
    Flag("--from", dest="from_store", metavar="STORE", help="A's store, if not the usual one"),
    Flag("--to", dest="to_store", metavar="STORE", help="B's store, if not the usual one"),
)
def projects_copy(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Start project B from a checkpoint of project A, with its variables."""
    if not (options.name or options.from_store or options.to_store):
        raise InvalidRequestError("Give the copy a name, or another store with --to or --from.")
    made = manager.copy_project(
        options.source,
        options.name or options.source,
        at=options.at,
        from_store=options.from_store,
        to_store=options.to_store,
        listener=terminal.report,
    )
    return Answer(made)


@command("projects remove", Flag("name", metavar="A"), switch("--yes", "do not ask"))
def projects_remove(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Delete every checkpoint of a project."""
    if not options.yes:
        if not sys.stdin.isatty():
            raise InvalidRequestError("Removing asks first, and there is nobody to ask. Add --yes.")
        terminal.write(sys.stderr, f"Delete every checkpoint of {options.name!r}? [y/N] ")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            return Answer(None, "Nothing was removed.", 1)
    return Answer(manager.remove_project(options.name, listener=terminal.report))


@command("projects import", flags.PROJECT, Flag("folder", metavar="DIR", type=Path))
def projects_import(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Make checkpoints of the archives of the older colab-persist."""
    done = manager.import_projects(
        options.folder, project=options.project, listener=terminal.report
    )
    return Answer(done, exit_code=int(bool(done.refused)))


@command("usage", flags.USAGE)
def usage(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Show time and units by day, project and hardware."""
    spending = manager.spending(parse_duration(options.since))
    return Answer(spending, spending_table(spending).text)
