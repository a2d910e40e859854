"""One tree of a save in the making: what is unchanged, and what must still be read."""

import os
import stat
from collections.abc import Container

from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints.format.chunker import MAX_CHUNK
from colab_persist_ext.checkpoints.format.tree import Entry
from colab_persist_ext.checkpoints.progress import Meter
from colab_persist_ext.checkpoints.records import Unsaved
from colab_persist_ext.checkpoints.saving.cache import View
from colab_persist_ext.checkpoints.saving.file_reader import (
    FileReader,
    UnstableError,
    open_file,
    starts_with,
)
from colab_persist_ext.checkpoints.saving.scan import Scan, has_settled
from colab_persist_ext.checkpoints.saving.secrecy import SecretFoundError, SecretSearch


class Draft:
    """Compares a scan with the last checkpoint. `lost` names packs that the store has lost."""

    def __init__(
        self, found: Scan, base: View, lost: Container[str] = (), *, reread: bool = False
    ) -> None:
        self.found = found
        self.view = View(dict(found.others))
        self.unread: list[str] = []
        self.withheld: list[str] = []
        self._base = base
        self._lost = lost
        for path, stamp in found.files.items():
            entry = base.entries.get(path)
            if base.stamps.get(path) != stamp or (entry and (reread or not self._is_stored(entry))):
                self.unread.append(path)
                continue
            self.view.stamps[path] = base.stamps[path]
            if entry:
                self.view.entries[path] = entry
            else:
                self.withheld.append(path)
        # Large files go first, so that their packs upload while the small ones are read.
        self.unread.sort(key=lambda path: (found.files[path][0] <= MAX_CHUNK, path))

    @property
    def unread_bytes(self) -> int:
        return sum(self.found.files[path][0] for path in self.unread)

    @property
    def rewritten_bytes(self) -> int:
        """The size of the files that were saved before and have changed, other than by growing."""
        return sum(self.found.files[path][0] for path in self.unread if self._was_rewritten(path))

    def read(self, files: FileReader, meter: Meter, *, last_try: bool) -> None:
        """Try each unread file once. Those that would not hold still stay unread."""
        paths, self.unread = self.unread, []
        for path in paths:
            scanned = self.found.files[path]
            settled, counted = has_settled(scanned), meter.bytes
            try:
                previous = self._base.entries.get(path)
                result = files.read(self._location(path), previous, last_try=last_try)
            except UnstableError:
                self.unread.append(path)
                meter.bytes = counted
                continue
            except SecretFoundError:
                self.withheld.append(path)
                if settled:
                    self.view.stamps[path] = scanned
            else:
                if result:
                    self.view.entries[path], stamp = result
                    if stamp:
                        self.view.stamps[path] = stamp
            meter.advance(files=1, size=counted + scanned[0] - meter.bytes)

    def give_up(self) -> list[str]:
        """Keep the last saved version of whatever could not be read, and return its paths."""
        stale = self.unread + self.found.unreadable
        below = tuple(f"{path}/" for path in self.found.unreadable)
        older = [path for path in self._base.entries if path.startswith(below)] if below else []
        for path in stale + older:
            if (entry := self._base.entries.get(path)) and self._is_stored(entry):
                self.view.entries.setdefault(path, entry)
        return stale

    def differs(self, secrets: SecretSearch) -> bool:
        """Whether a save would find a change. Reads only the files whose stamps do not match."""
        unread = set(self.unread)
        expected = {path: e for path, e in self._base.entries.items() if path not in unread}
        return (
            bool(self.found.unreadable)
            or self.view.entries != expected
            or not all(self._is_unchanged(path, secrets) for path in self.unread)
        )

    def unsaved(self, secrets: SecretSearch) -> Unsaved:
        gains = {p: self._gain(p) for p in self.unread if not self._is_unchanged(p, secrets)}
        written = [path for path, gain in gains.items() if gain is None]
        appended = {path: gain for path, gain in gains.items() if gain}
        return Unsaved((*written, *self.found.unreadable), appended)

    def holding_secrets(self, secrets: SecretSearch) -> list[str]:
        return self.withheld + [path for path in self.unread if self._holds_secret(path, secrets)]

    def _is_unchanged(self, path: str, secrets: SecretSearch) -> bool:
        entry = self._base.entries.get(path)
        if not entry:
            return self._holds_secret(path, secrets)
        with logged(OSError), open_file(self._location(path)) as file:
            now = os.fstat(file.fileno())
            return (
                entry[:3] == ("file", stat.S_IMODE(now.st_mode), now.st_mtime_ns)
                and entry.size == now.st_size
                and starts_with(file, entry.chunks)
            )
        return False

    def _gain(self, path: str) -> int | None:
        """The bytes appended to a file since it was saved, or None if it is new or rewritten."""
        if (entry := self._base.entries.get(path)) and entry.kind == "file":
            with logged(OSError), open_file(self._location(path)) as file:
                if starts_with(file, entry.chunks):
                    return os.fstat(file.fileno()).st_size - entry.size
        return None

    def _was_rewritten(self, path: str) -> bool:
        entry = self._base.entries.get(path)
        if not entry or not entry.chunks:
            return False
        with logged(OSError), open_file(self._location(path)) as file:
            return not starts_with(file, entry.chunks[-1:], entry.size - entry.chunks[-1].size)
        return True

    def _holds_secret(self, path: str, secrets: SecretSearch) -> bool:
        with logged(OSError), open_file(self._location(path)) as file:
            return secrets.appear_in_file(file)
        return False

    def _is_stored(self, entry: Entry) -> bool:
        return not self._lost or not any(chunk.pack in self._lost for chunk in entry.chunks)

    def _location(self, path: str) -> str:
        return f"{self.found.root}/{path}"
