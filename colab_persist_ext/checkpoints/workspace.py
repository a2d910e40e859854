"""One writer's view of a project: a folder, and the checkpoint that it was last equal to."""

import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import get_args

from ..errors import InvalidRequestError
from ..events import Listener, ignore
from .cache import Baseline, Cache, View
from .draft import Draft
from .exclusions import Exclusions
from .extract import extract
from .folder_store import FolderStore
from .layout import Inventory
from .manifest import Manifest, merge
from .progress import Meter
from .records import Checkpoint, Kind, Restored, Saved, SaveOptions
from .repository import Repository, local_errors
from .save import PacksLostError, Save, redact
from .scan import TICK_NS, Scan, has_settled, scan
from .stability import GrowthWatch
from .staging import Stage, require_vacant
from .threads import at_low_priority
from .tree import FILES, STATE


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
        """The secrets that no saved file holds. They are never written down."""

    @property
    def head(self) -> Checkpoint | None:
        """The checkpoint that was last saved or restored here."""
        head = self._cache.load().head
        return head.checkpoint if head else None

    def has_changes(self) -> bool:
        """Whether there is anything to save. Looks only at the local disk."""
        base = self._cache.load()
        if base.rolled_back or (base.head and base.head.checkpoint.stale):
            return True
        with local_errors(f"read {self.root}"):
            scans = self._scan(self.options)
        if not base.head:
            return not all(found.is_empty for found in scans.values())
        return any(Draft(found, base.views[tree]).differs() for tree, found in scans.items())

    def save(self, kind: Kind, message: str = "", listener: Listener = ignore) -> Saved:
        """Make a checkpoint, unless the head already is one. A listener that raises cancels it."""
        if kind not in get_args(Kind):
            raise InvalidRequestError(f"{kind!r} is no kind of save. Use timed, manual or final.")
        options, meter = self.options, Meter(listener, "checkpoint")
        message = redact(message, options)

        def attempt() -> Saved:
            meter.begin("Looking for changes")
            scans = self._scan(options)
            scans[FILES].refuse_over(options.max_bytes)
            save = Save(self.repository, self._cache, options, self._watch, meter, kind, message)
            reread = not self._screened.issuperset(options.secrets)
            saved = save.run(self._baseline(), scans, reread=reread)
            self._screened = set(options.secrets)
            return saved

        def work() -> Saved:
            with suppress(PacksLostError):
                return attempt()
            return attempt()

        with self._turn, local_errors(f"save {self.root}"):
            if not self.root.is_dir():
                raise InvalidRequestError(f"{self.root} is not a folder. Name the folder to save.")
            return at_low_priority(work, meter.cancel) if options.low_priority else work()

    def restore(
        self, snapshot: str = "latest", *, replace: bool = False, listener: Listener = ignore
    ) -> Restored | None:
        """None if the project has no checkpoints yet. `replace` keeps what saves leave out."""
        with self._turn, local_errors(f"restore into {self.root}"):
            inventory = self.repository.inventory()
            if snapshot == "latest" and not inventory.manifests:
                return None
            if not replace:
                require_vacant(self.root)
            meter = Meter(listener, "restore")
            return self.repository.first_usable(
                snapshot, inventory, lambda found: self._unpack(found, inventory, replace, meter)
            )[0]

    def _unpack(
        self, manifest: Manifest, inventory: Inventory, replace: bool, meter: Meter
    ) -> None:
        folders = {STATE: self.state, FILES: self.root}
        views = {
            tree: View(self.repository.tree(manifest, tree) if folder else {})
            for tree, folder in folders.items()
        }
        # An older checkpoint is continued as if it were an edit of the newest, or it would fork.
        _, newest = self.repository.first_usable("latest", inventory, lambda found: found)
        entries = [entry for view in views.values() for entry in view.entries.values()]
        with ExitStack() as stack:
            stages = {t: stack.enter_context(closing(Stage(f))) for t, f in folders.items() if f}
            stages[FILES].require_room(view.entries for view in views.values())
            files = sum(entry.kind != "folder" for entry in entries)
            meter.begin("Restoring", files, sum(entry.size for entry in entries))
            reader = self.repository.reader()
            for tree, stage in stages.items():
                views[tree].stamps = extract(views[tree].entries, stage.folder, reader, meter)
            meter.report()
            time.sleep(TICK_NS / 1e9)  # From now on, any write changes a file's stamp.
            for view in views.values():
                view.stamps = {path: s for path, s in view.stamps.items() if has_settled(s)}
            unsaved = self._unsaved_paths() if replace else []
            stages[FILES].publish(replace=replace, carry_over=unsaved)
            if STATE in stages:
                stages[STATE].publish(replace=True)
        self._cache.store(
            Baseline(
                manifest,
                views,
                parent=newest.checkpoint.snapshot,
                ancestry=merge(manifest.lineage, newest.lineage),
            )
        )
        self._screened = set()

    def _unsaved_paths(self) -> list[str]:
        found = self._scan(self.options)[FILES]
        return found.left_out + Draft(found, self._cache.load().views[FILES]).withheld

    def _baseline(self) -> Baseline:
        """Without a head, the newest checkpoint still spares us uploading what it holds."""
        base = self._cache.load()
        if not base.head:
            self._cache.store(base)  # Whatever happens next, this writer keeps its name.
        return base

    def _scan(self, options: SaveOptions) -> dict[str, Scan]:
        ours = [self._cache.folder, self.state]
        if isinstance(store := self.repository.store, FolderStore):
            ours += store.root, store.root / self.repository.project
        rules = Exclusions(self.root, options.exclude)
        return {
            FILES: scan(self.root, rules, tuple(filter(None, ours))),
            STATE: scan(self.state),
        }
