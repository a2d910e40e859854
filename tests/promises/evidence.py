"""What really happened, read from Drive, the ledger and the disks rather than from a manager."""

import json
import os
import signal
import tempfile
from contextlib import closing
from pathlib import Path

from colab_persist_ext.checkpoints import FolderStore, Repository
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import Allocation
from colab_persist_ext.protocol import layout, wire
from colab_persist_ext.protocol.records import Report
from tests.support.waiting import until


def repository(colab, project="default"):
    """A project as Google holds it, without what still waits in a VM's cache."""
    return Repository(FolderStore(colab.drive.folder / "colab-persist"), project)


def on_drive(colab, snapshot="latest", project="default"):
    """The text of each file in a checkpoint. Empty if the project has no whole one."""
    stored = repository(colab, project)
    with colab.drive.lock, tempfile.TemporaryDirectory() as folder:
        if not stored.listing().checkpoints:
            return {}
        stored.restore(snapshot, Path(folder, "copy"))
        return {f.name: f.read_text() for f in Path(folder, "copy").iterdir() if f.is_file()}


def report(vm):
    """The supervisor's own view."""
    return wire.decode(Report, json.loads((vm.content / layout.STATUS).read_bytes()))


def age_report(vm, seconds):
    stored = json.loads((vm.content / layout.STATUS).read_bytes())
    stored["written_at"] -= seconds
    (vm.content / layout.STATUS).write_text(json.dumps(stored))


def await_reports(vm, count):
    """Wait until the supervisor has written `count` more of them, at one a second."""
    status = vm.content / layout.STATUS
    for _ in range(count):
        last = status.stat().st_mtime_ns
        until(lambda: status.stat().st_mtime_ns != last)  # noqa: B023


def await_flush(colab):
    until(lambda: any(request.path == "/drivefs/flush" for request in colab.requests))


def kernel_activity(vm):
    return {kernel["id"]: kernel["last_activity"] for kernel in vm.kernels()}


def supervisor_pid(vm):
    return json.loads(layout.Layout(vm.content).address.read_bytes())["pid"]


def kill_supervisor(vm):
    """Returns once the guardian has started another."""
    os.kill(pid := supervisor_pid(vm), signal.SIGKILL)
    until(lambda: supervisor_pid(vm) != pid)


def saved_variables(colab):
    manifest = repository(colab).read_state("latest", "variables/manifest.json")
    return json.loads(manifest)["variables"]["names"]


def allocations(home):
    with closing(Ledger(home, "colab")) as ledger:
        return ledger.select(Allocation)


def notebook_hash(allocation):
    return allocation.id.replace("-", "_").ljust(44, ".")


def leaks(secrets, *places):
    """Those of `places` that hold a secret. A `Path` stands for every file below it."""
    found = []
    for place in places:
        files = filter(Path.is_file, place.rglob("*")) if isinstance(place, Path) else ()
        for name, data in [(place, repr(place).encode()), *((f, _read(f)) for f in files)]:
            if any(secret.encode() in data for secret in secrets):
                found.append(name)
    return found


def _read(file):
    try:
        return file.read_bytes()
    except FileNotFoundError:  # A draft, which has since been renamed.
        return b""
