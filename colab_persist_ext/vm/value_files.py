"""Files that values depend on. Each is found again on the next runtime, or saved with its value."""

import functools
import hashlib
import mmap
import operator
import os
import re
import tempfile
from pathlib import Path

from colab_persist_ext.base.drafts import replacing
from colab_persist_ext.base.logs import logged
from colab_persist_ext.vm.reduction import Call, RawBytes, Receiver, Sender

_HUB_FILE = re.compile(r"/(models|datasets)--[^/]+/snapshots/[0-9a-f]{40}/")
_SMALL_BYTES = 32 << 20


def path_on_arrival(file: str, owner: object, sender: Sender, *, in_place: bool = False) -> Call:
    """A value that arrives as the path of `file`, whose content is carried along if need be.

    A carried file is put back at its own path with `in_place`, and else in a temporary folder.
    """
    key = "plan", file
    if key not in sender.notes:
        sender.notes[key] = _plan(Path(file), sender, in_place)
    call: Call = sender.notes[key][0]
    if caveat := sender.notes[key][1]:
        sender.warn(owner, caveat)
    return call


def follow_path(text: str, sender: Sender, warns: bool) -> tuple[object, bool]:
    """What to save for a string that may be a path, and whether that path will lead nowhere.

    The second is checked only with `warns`.
    """
    if _HUB_FILE.search(text) and os.path.isfile(text) and os.path.getsize(text) < _SMALL_BYTES:
        return path_on_arrival(text, text, sender, in_place=True), False  # Such as a vocabulary.
    return _moved_with_content(text), warns and _is_left_behind(text, sender)


def _is_left_behind(text: str, sender: Sender) -> bool:
    """Whether this is the path of a file, or of a folder with files, that the receiver lacks."""
    key = "is unsaved", os.path.dirname(text)
    if key not in sender.notes:  # A dataset may list a million files in a few folders.
        sender.notes[key] = not sender.will_be_there(Path(key[1])) and os.path.isdir(key[1])
    if not sender.notes[key] or not key[1].strip("/"):
        return False
    if os.path.isfile(text):
        return True
    with logged(OSError):  # `text` may be a folder that lasts, although its parent does not.
        return (
            os.path.isdir(text)
            and not sender.will_be_there(Path(text))
            and any(Path(text).iterdir())
        )
    return False


def _moved_with_content(text: str) -> object:
    """A local runtime's `/content` is a folder of its own, so paths into it must move with it."""
    content = str(_roots().get("content", "/content"))
    if content == "/content" or not text.startswith(f"{content}/"):
        return text
    return Call(operator.add, Call(_find, ("content", "")), text[len(content) :])


def _plan(path: Path, sender: Sender, in_place: bool) -> tuple[Call, str | None]:
    place, status = _portable(path), path.stat()
    if sender.will_be_there(path):
        return Call(_find, place), None
    if status.st_size > sender.room_for_files:
        return Call(_find, place), f"it needs {path.parent}, which is too large to be saved with it"
    sender.room_for_files -= status.st_size
    stamp = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
    data = RawBytes(status.st_size, functools.partial(_mapped, path), stamp=lambda: stamp)
    return Call(_put_down, Receiver, data, place, in_place), None


def _roots() -> dict[str, Path]:
    """The folders whose own paths differ between runtimes, innermost first."""
    return _roots_of(os.environ.get("COLAB_WORKSPACE"), os.environ.get("COLAB_STATE"))


@functools.cache
def _roots_of(workspace: str | None, state: str | None) -> dict[str, Path]:
    own = (
        {"workspace": Path(workspace), "content": Path(state).parents[3]}
        if workspace and state
        else {}
    )
    return own | {"tmp": Path(tempfile.gettempdir()), "root": Path("/")}


def _portable(path: Path) -> tuple[str, str]:
    roots = _roots() | {"root": Path(path.anchor)}
    name = next(name for name, root in roots.items() if path.is_relative_to(root))
    return name, path.relative_to(roots[name]).as_posix()


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _find(place: tuple[str, str]) -> str:
    return str(_roots()[place[0]] / place[1])


def _put_down(receiver: Receiver, data: bytearray, place: tuple[str, str], in_place: bool) -> str:
    if receiver.on_trial:
        return _find(place)
    if in_place:
        path = Path(_find(place))
    else:  # In a library's cache, a lone file could be taken for a complete download.
        folder = f"colab-persist-{hashlib.sha256(data).hexdigest()[:24]}"
        path = Path(tempfile.gettempdir(), folder, Path(place[1]).name)
    if not (in_place and path.exists()):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(data)
    data.clear()
    return str(path)
