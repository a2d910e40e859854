"""The commands for a runtime and its checkpoints."""

from argparse import Namespace

from colab_persist_ext.cli.terminal import Answer, Terminal, for_terminals
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.manager import drive_errands
from colab_persist_ext.manager.history.folders import FolderProject
from colab_persist_ext.manager.results import Checkpoint
from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.presentation.text import history_text, status_text
from colab_persist_ext.providers.hardware import CPU, GPUS, TPUS, Hardware


def start(options: Namespace, manager: SessionManager, terminal: Terminal) -> Answer:
    """Start a runtime, or reuse the running one."""
    wanted = chosen_hardware(options, manager)
    hardware = manager.start(wanted, runtime=options.runtime, listener=terminal.listen)
    text = f"Runtime {options.runtime!r} is running: {hardware}."
    return Answer({"runtime": options.runtime, "hardware": hardware}, text)


def status(options: Namespace, manager: SessionManager, terminal: Terminal) -> Answer:
    """Show runtimes, jobs and the last checkpoint."""
    found = manager.status(project=options.project, listener=terminal.listen)
    return Answer(found, for_terminals(status_text(found)))


def mount(options: Namespace, manager: SessionManager, terminal: Terminal) -> Answer:
    """Give a running runtime consent for Drive, and mount it."""
    store = drive_errands.mount(manager, options.runtime, terminal.listen)
    mounted = store == "drive"
    text = "Drive is mounted." if mounted else "This runtime's store needs no mount."
    return Answer({"runtime": options.runtime, "store": store, "mounted": mounted}, text)


def restart(options: Namespace, manager: SessionManager, terminal: Terminal) -> Answer:
    """Give a project a new kernel, with its variables."""
    manager.restart(
        project=options.project,
        runtime=options.runtime,
        fresh=options.fresh,
        listener=terminal.listen,
    )
    return Answer({"runtime": options.runtime, "project": options.project or manager.project})


def stop(options: Namespace, manager: SessionManager, terminal: Terminal) -> Answer:
    """Save, release the runtime, and verify that it is gone."""
    done = manager.stop(runtime=options.runtime, discard=options.discard, listener=terminal.report)
    return Answer(done, exit_code=int(done.runtime_cleanup in ("unverified", "pending")))


def save(options: Namespace, manager: SessionManager, terminal: Terminal) -> Answer:
    """Make a durable checkpoint of a runtime's projects, or of a local folder."""
    saved: tuple[Checkpoint, ...]
    if (options.folder is None) != (options.store is None):
        raise InvalidRequestError("To save a local folder, give both --from and --store.")
    if options.folder is None:
        saved = manager.save(options.message, runtime=options.runtime, listener=terminal.report)
    else:
        project = FolderProject(manager, options.store, options.project)
        saved = (project.save(options.folder, options.message, terminal.report),)
    return Answer({"checkpoints": saved}, exit_code=int(any(found.stale for found in saved)))


def checkpoints(options: Namespace, manager: SessionManager, terminal: Terminal) -> Answer:
    """List a project's checkpoints, newest first."""
    if options.store is None:
        history = manager.checkpoints(
            project=options.project,
            runtime=options.runtime,
            verify=options.verify,
            prune=options.prune,
            listener=terminal.listen,
        )
    else:
        project = FolderProject(manager, options.store, options.project)
        history = project.history(options.verify, options.prune, terminal.listen)
    damaged = history.verification and history.verification.damaged
    return Answer(history, history_text(history), int(bool(damaged)))


def restore(options: Namespace, manager: SessionManager, terminal: Terminal) -> Answer:
    """Restore a checkpoint into a running runtime's workspace, or into a local folder."""
    if options.store is None:
        return Answer(
            manager.restore(
                options.snapshot,
                project=options.project,
                runtime=options.runtime,
                to=options.to,
                replace=options.replace,
                start=False,
                listener=terminal.report,
            )
        )
    if options.to is None:
        raise InvalidRequestError("--store restores to this computer. Name a folder with --to.")
    project = FolderProject(manager, options.store, options.project)
    return Answer(project.restore(options.snapshot, options.to, terminal.report))


def chosen_hardware(options: Namespace, manager: SessionManager) -> Hardware | None:
    if options.gpu is not None:
        return Hardware.parse(options.gpu, options.high_mem, GPUS)
    if options.tpu is not None:
        return Hardware.parse(options.tpu, options.high_mem, TPUS)
    if options.cpu or options.high_mem:
        return Hardware.parse(CPU if options.cpu else manager.accelerator, options.high_mem)
    return None
