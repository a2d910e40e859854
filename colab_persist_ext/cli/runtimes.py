"""The commands for a runtime and its checkpoints."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from colab_persist_ext.cli.command import Manager, command
from colab_persist_ext.cli.terminal import Answer, Terminal
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.manager.results import Checkpoint
from colab_persist_ext.presentation import flags
from colab_persist_ext.presentation.flags import Flag, OneOf, hardware_of, wait_of, where_of
from colab_persist_ext.presentation.remedies import for_terminal, worded
from colab_persist_ext.presentation.tables import history_table
from colab_persist_ext.presentation.text import status_text
from colab_persist_ext.stores import storage_type

if TYPE_CHECKING:
    from colab_persist_ext.manager.folder_manager import FolderManager

_STORE = Flag("--store", metavar="FOLDER", help="use this store, and no runtime")


@command("start", flags.START)
def start(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Start a runtime, or reuse the running one."""
    wanted = hardware_of(options, manager.accelerator)
    hardware = manager.start(
        wanted, runtime=options.runtime, wait=wait_of(options), listener=terminal.listen
    )
    text = f"Runtime {options.runtime!r} is running: {hardware}."
    return Answer({"runtime": options.runtime, "hardware": hardware}, text)


@command("status", flags.PROJECT)
def status(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Show runtimes, jobs and the last checkpoint."""
    found = manager.status(project=options.project, listener=terminal.listen)
    return Answer(found, status_text(worded(found, for_terminal)))


@command("mount", flags.RUNTIME)
def mount(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Give a running runtime consent for Drive, and mount it."""
    store = manager.mount(runtime=options.runtime, listener=terminal.listen)
    mounted = storage_type(store).needs_mount
    text = "Drive is mounted." if mounted else "This runtime's store needs no mount."
    return Answer({"runtime": options.runtime, "store": store, "mounted": mounted}, text)


@command("restart", flags.RESTART)
def restart(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Give a project a new kernel, with its variables."""
    manager.restart(fresh=options.fresh, listener=terminal.listen, **where_of(options))
    return Answer({"runtime": options.runtime, "project": options.project or manager.project})


@command("stop", flags.STOP)
def stop(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Save, release the runtime, and verify that it is gone."""
    done = manager.stop(runtime=options.runtime, discard=options.discard, listener=terminal.report)
    return Answer(done, exit_code=int(done.has_failed))


@command(
    "save",
    flags.SAVE,
    flags.PROJECT,
    Flag("--from", dest="folder", metavar="DIR", type=Path, help="a local folder"),
    _STORE,
)
def save(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Make a durable checkpoint of a runtime's projects, or of a local folder."""
    if options.folder is not None or options.store is not None:
        raise InvalidRequestError("To save a local folder, give both --from and --store.")
    return _saved(manager.save(options.message, runtime=options.runtime, listener=terminal.report))


@command("checkpoints", flags.CHECKPOINTS, _STORE)
def checkpoints(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """List a project's checkpoints, newest first."""
    history = manager.checkpoints(
        verify=options.verify,
        prune=options.prune,
        store=options.store,
        listener=terminal.listen,
        **where_of(options),
    )
    damaged = history.verification and history.verification.damaged
    return Answer(history, history_table(history).text, int(bool(damaged)))


@command("restore", flags.RESTORE, OneOf(flags.TO, flags.REPLACE), _STORE)
def restore(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Restore a checkpoint into a running runtime's workspace, or into a local folder."""
    restored = manager.restore(
        options.snapshot,
        to=options.to,
        replace=options.replace,
        start=False,
        store=options.store,
        listener=terminal.report,
        **where_of(options),
    )
    return Answer(restored)


def folder_command(
    options: Namespace,
) -> Callable[[Namespace, FolderManager, Terminal], Answer] | None:
    """The form of `save` or `restore` that needs no runtime, if that is what was asked for."""
    if options.command is save and None not in (options.folder, options.store):
        return _save_folder
    if options.command is restore and None not in (options.to, options.store):
        return _restore_folder
    return None


def _save_folder(options: Namespace, manager: FolderManager, terminal: Terminal) -> Answer:
    where = options.folder, options.store, options.message
    return _saved((manager.save_folder(*where, project=options.project, listener=terminal.report),))


def _restore_folder(options: Namespace, manager: FolderManager, terminal: Terminal) -> Answer:
    where = options.to, options.store, options.snapshot
    return Answer(manager.restore_folder(*where, project=options.project, listener=terminal.report))


def _saved(checkpoints: tuple[Checkpoint, ...]) -> Answer:
    return Answer({"checkpoints": checkpoints}, exit_code=int(any(c.stale for c in checkpoints)))
