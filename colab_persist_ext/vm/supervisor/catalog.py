"""Reading the store on behalf of a client, which cannot reach a mounted Drive itself."""

import os

from colab_persist_ext.checkpoints import MissingObjectError
from colab_persist_ext.events import Listener
from colab_persist_ext.vm.history import History, survey
from colab_persist_ext.vm.job_files import read_stored_job
from colab_persist_ext.vm.records import Activity, Blob, JobRecord
from colab_persist_ext.vm.supervisor.context import Context
from colab_persist_ext.vm.supervisor.project import Project
from colab_persist_ext.vm.supervisor.projects import Projects
from colab_persist_ext.vm.supervisor.transfers import Transfers


class Catalog:
    def __init__(self, context: Context, projects: Projects, transfers: Transfers) -> None:
        self._context = context
        self._projects = projects
        self._transfers = transfers

    def list_checkpoints(
        self, project: str, client: str, verify: bool, prune: bool, listener: Listener
    ) -> History:
        target = self._readable(project)
        if not (verify or prune):
            return survey(target.repository, target.stamp)
        activity = Activity(f"check-{os.urandom(3).hex()}", "transfer", project, client)
        with self._context.gate.working(activity), self._context.store_lock:
            return survey(target.repository, target.stamp, verify, prune, listener)

    def stored_job(self, project: str, id: str) -> JobRecord | None:
        return read_stored_job(self._readable(project).repository, id)

    def list_objects(self, lease: Activity, folder: str) -> dict[str, int]:
        self._transfers.renew(lease)
        return self._readable(lease.project).storage.store.list(folder)

    def read_object(
        self, lease: Activity, key: str, offset: int, length: int | None
    ) -> Blob | None:
        try:
            data = self._readable(lease.project).storage.store.read(key, offset, length)
        except MissingObjectError:
            return None
        return self._transfers.offer(lease, data)

    def _readable(self, name: str) -> Project:
        project = self._projects.get(name)
        project.storage.require()
        return project
