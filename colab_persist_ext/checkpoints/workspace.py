"""One writer's view of a project: a folder, and the checkpoint that it was last equal to."""

import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import get_args

from colab_persist_ext.base.logs import logged
from colab_persist_ext.base.threads import at_low_priority
from colab_persist_ext.checkpoints.backends.folder_store import FolderStore
from colab_persist_ext.checkpoints.format.layout import Inventory
from colab_persist_ext.checkpoints.format.manifest import CheckpointManifest, merge
from colab_persist_ext.checkpoints.format.tree import FILES, STATE, Tree
from colab_persist_ext.checkpoints.progress import Meter
from colab_persist_ext.checkpoints.records import (
    Checkpoint,
    Headroom,
    Kind,
    Restored,
    Saved,
    SaveOptions,
    Unsaved,
)
from colab_persist_ext.checkpoints.repository import Repository, local_errors
from colab_persist_ext.checkpoints.restoring.extract import extract
from colab_persist_ext.checkpoints.restoring.staging import StagingFolder, require_vacant
from colab_persist_ext.checkpoints.saving.cache import Baseline, Cache, View
from colab_persist_ext.checkpoints.saving.draft import Draft
from colab_persist_ext.checkpoints.saving.exclusions import Exclusions
from colab_persist_ext.checkpoints.saving.file_reader import GrowthWatch
from colab_persist_ext.checkpoints.saving.save import PacksLostError, SaveRun
from colab_persist_ext.checkpoints.saving.scan import TICK_NS, Scan, has_settled, scan
from colab_persist_ext.checkpoints.saving.secrecy import SecretSearch
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.events import Listener, Notice, ignore


class Workspace:
    """Saves and restores `root`, and with it `state`, to which no exclusion rule applies.

    `cache` is a private local folder, with which a new process carries on where this one ended.
    Saves and restores take turns; `head` and `has_changes` never wait for them.
    """

    def __init__(
        self,
        repository: Repository,
        root: Path,
        state: Path | None,
        cache: Path,
        options: SaveOptions = SaveOptions(),  # noqa: B008  (frozen)
    ) -> None:
        self.repository = repository
        self.root = root
        self.state = state
        self.options = options
        self._cache = Cache(cache, repository.project)
        self._turn = threading.Lock()
        self._watch = GrowthWatch()
        self._screened: set[bytes] = set()
        """The secrets that the saved files have been searched for. Kept only in memory."""

    @property
    def head(self) -> Checkpoint | None:
        """The checkpoint that was last saved or restored here."""
        head = self._cache.load().head
        return head.checkpoint if head else None

    @property
    def saved_files(self) -> Tree:
        return self._cache.load().views[FILES].entries

    def has_changes(self) -> bool:
        """Whether there is anything to save. Looks only at the local disk."""
        base = self._cache.load()
        if base.rolled_back or (base.head and base.head.checkpoint.stale):
            return True
        with local_errors(f"read {self.root}"):
            scans = self._scan(self.options)
        if not base.head:
            return not all(found.is_empty for found in scans.values())
        secrets = SecretSearch(self.options.secrets)
        return any(Draft(found, base.views[tree]).differs(secrets) for tree, found in scans.items())

    def unsaved(self) -> Unsaved:
        """What would be lost with `root`. Unlike `has_changes`, it counts only content."""
        with local_errors(f"read {self.root}"):
            draft = Draft(self._scan(self.options)[FILES], self._cache.load().views[FILES])
        return draft.unsaved(SecretSearch(self.options.secrets))

    def written_since(self, moment: float, or_touched: bool = False) -> list[str]:
        """The files that saves take in, and whose contents were written since this Unix time.

        `or_touched` adds those that were only moved, linked, or given another mode or date.
        """
        with local_errors(f"read {self.root}"):
            stamps = self._scan(self.options)[FILES].files
        return sorted(
            path
            for path, (_, _, written, touched, *_) in stamps.items()
            if (touched if or_touched else min(written, touched)) / 1e9 > moment
        )

    def save(
        self,
        kind: Kind,
        message: str = "",
        listener: Listener = ignore,
        headroom: Headroom = Headroom(),  # noqa: B008  (frozen)
    ) -> Saved:
        """Make a checkpoint, unless nothing has changed. A listener that raises cancels it."""
        if kind not in get_args(Kind):
            raise InvalidRequestError(f"{kind!r} is no kind of save. Use timed, manual or final.")
        options, meter = self.options, Meter(listener, "checkpoint")
        secrets = SecretSearch(options.secrets)

        def attempt() -> Saved:
            meter.begin("Looking for changes")
            scans = self._scan(options)
            scans[FILES].refuse_over(options.max_bytes)
            save = SaveRun(
                self.repository, self._cache, secrets, options.patience, self._watch, meter,
                kind, message, headroom, options.created_at,
            )  # fmt: skip
            saved = save.run(scans, reread=not self._screened.issuperset(secrets.values))
            self._screened = set(secrets.values)
            return saved

        def work() -> Saved:
            with logged(PacksLostError):
                return attempt()
            return attempt()  # The second attempt sees which packs are gone, and stores them again.

        with self._turn, local_errors(f"save {self.root}"):
            if not self.root.is_dir():
                raise InvalidRequestError(f"{self.root} is not a folder. Name the folder to save.")
            return at_low_priority(work, meter.cancel) if options.low_priority else work()

    def restore(
        self, snapshot: str = "latest", *, replace: bool = False, listener: Listener = ignore
    ) -> Restored | None:
        """Restore a checkpoint. Returns None if the project has none yet.

        With `replace`, the folder need not be empty, and the files that saves leave out stay in it.
        """
        with self._turn, local_errors(f"restore into {self.root}"):
            inventory = self.repository.inventory()
            if snapshot == "latest" and not inventory.manifests:
                return None
            if not replace:
                require_vacant(self.root)
            return self.repository.first_usable(
                snapshot, inventory, lambda found: self._adopt(found, inventory, replace, listener)
            )[0]

    def _adopt(
        self, manifest: CheckpointManifest, inventory: Inventory, replace: bool, listener: Listener
    ) -> None:
        folders = {FILES: self.root, STATE: self.state}
        views = {
            t: View(self.repository.tree(manifest, t) if f else {}) for t, f in folders.items()
        }
        # After a rollback the next save continues the newest checkpoint, so history does not fork.
        _, newest = self.repository.first_usable("latest", inventory, lambda found: found)
        ancestry = merge(manifest.lineage, newest.lineage)
        kept = None
        with ExitStack() as stack:
            stages = {
                t: stack.enter_context(closing(StagingFolder(f))) for t, f in folders.items() if f
            }
            self._fill(stages, views, Meter(listener, "restore"))
            if replace:
                kept = stages[FILES].replace(self._unsaved_paths())
            else:
                stages[FILES].publish()
            if STATE in stages:
                stages[STATE].replace()
        parent = newest.checkpoint.snapshot
        self._cache.store(Baseline(manifest, views, parent=parent, ancestry=ancestry))
        self._screened = set()
        if kept:
            text = f"Some files that no checkpoint holds were in the way. They are now in {kept}."
            listener(Notice(text, warning=True))

    def _fill(self, stages: dict[str, StagingFolder], views: dict[str, View], meter: Meter) -> None:
        stages[FILES].require_room(view.entries for view in views.values())
        entries = [entry for view in views.values() for entry in view.entries.values()]
        files = sum(entry.kind != "folder" for entry in entries)
        meter.begin("Restoring", files, sum(entry.size for entry in entries))
        reader = self.repository.reader()
        stamps = {t: extract(views[t].entries, s.folder, reader, meter) for t, s in stages.items()}
        meter.report()
        time.sleep(TICK_NS / 1e9)  # From now on, any write changes a file's stamp.
        for tree, found in stamps.items():
            views[tree].stamps = {path: s for path, s in found.items() if has_settled(s)}

    def _unsaved_paths(self) -> list[str]:
        found = self._scan(self.options)[FILES]
        draft = Draft(found, self._cache.load().views[FILES])
        return found.left_out + draft.holding_secrets(SecretSearch(self.options.secrets))

    def _scan(self, options: SaveOptions) -> dict[str, Scan]:
        rules, secrets = Exclusions(self.root, options.exclude), SecretSearch(options.secrets)
        ours = self._own_folders()

        def stays_behind(path: str, is_folder: bool) -> bool:
            is_excluded = path in ours or rules.excludes(path, is_folder)
            return is_excluded or options.is_private(path, is_folder)

        return {
            FILES: scan(self.root, secrets, stays_behind),
            STATE: scan(self.state, secrets, lambda path, is_folder: False),
        }

    def _own_folders(self) -> set[str]:
        """A store or cache inside the workspace must not be saved into itself."""
        folders = [self._cache.folder]
        if isinstance(store := self.repository.store, FolderStore):
            folders += store.root, store.root / self.repository.project
        root = self.root.resolve()
        inside = (path for path in map(Path.resolve, folders) if path.is_relative_to(root))
        return {path.relative_to(root).as_posix() for path in inside}
