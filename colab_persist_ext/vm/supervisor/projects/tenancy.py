"""Notebooks written for Colab work in /content itself, so one project at a time can live there.

Its files are moved in. Its workspace then holds a hard link to each, and is saved as any other.
"""

import os
import shutil
from collections.abc import Collection

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.checkpoints.repository import local_errors
from colab_persist_ext.events import format_names
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.vm.supervisor.projects.elsewhere import users_entries
from colab_persist_ext.vm.supervisor.projects.project import Project


class Tenancy:
    """Callers hold the project's lock and `content_lock`, so no save sees files on their way."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._restored: dict[str, tuple[str, ...]] = {}  # The names that each project put back.

    def put_back(self, project: Project, overwrite: bool) -> tuple[tuple[str, ...], list[str]]:
        self._restored[project.name], in_the_way = project.elsewhere.put_back(overwrite)
        return self._restored[project.name], in_the_way

    def has_asked(self, project: Project) -> bool:
        """Whether it has ever worked in /content, in which case its session has paths there."""
        return (project.state / "lives-in-content").exists()

    def obstacle(self, project: Project, opened: Collection[Project]) -> str | None:
        """Why the project cannot move in as things stand."""
        own = (path.name for path in project.root.glob("*"))
        twins = sorted(name for name in own if os.path.lexists(self._layout.content / name))
        clash = f"Its workspace has {format_names(twins)}, as /content does" if twins else None
        return self.other_user(project, opened) or clash

    def other_user(self, project: Project, opened: Collection[Project]) -> str | None:
        """Who has /content: its tenant, or a project whose files may be the ones lying there."""
        if tenant := self._layout.tenant:
            return f"Project {tenant!r} works there"
        present = sorted(path.name for path in users_entries(self._layout.content))
        owners = [other.name for other in opened]
        owners += [owner for owner, names in self._restored.items() if {*names} & {*present}]
        if present and (others := [owner for owner in owners if owner != project.name]):
            return f"Project {others[0]!r} has files there ({format_names(present)})"
        return None

    def move_in(self, project: Project) -> None:
        with local_errors("move the workspace into /content"):
            (project.state / "lives-in-content").touch()
            shutil.rmtree(project.state / "content", ignore_errors=True)
            for path in project.root.iterdir():
                path.rename(self._layout.content / path.name)
            write_atomically(self._layout.tenant_file, project.name)
        self._restored.clear()
        project.reopen()
        project.gather()

    def move_out(self, project: Project) -> None:
        with local_errors("move the files out of /content"):
            shutil.rmtree(project.root)
            project.root.mkdir()
            for path in users_entries(self._layout.content):
                path.rename(project.root / path.name)
            self._layout.tenant_file.unlink()
        project.reopen()
