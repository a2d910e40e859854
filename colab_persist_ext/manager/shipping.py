"""The archive of our own code that each runtime gets."""

import functools
import hashlib
import io
import zipfile
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_SHIPPED = (
    *("__init__.py", "connections.py", "errors.py", "events.py"),
    *("vm", "datasets", "checkpoints"),
)


@functools.cache
def archive() -> tuple[str, bytes]:
    """Its name, which follows from its contents, and its bytes."""
    members = {
        "colab_persist/__init__.py": b"",
        "colab_persist/datasets.py": (_PACKAGE / "vm" / "datasets_alias.py").read_bytes(),
    }
    for file in sorted(_PACKAGE.rglob("*.py")):
        if file.relative_to(_PACKAGE).parts[0] in _SHIPPED:
            members[file.relative_to(_PACKAGE.parent).as_posix()] = file.read_bytes()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as bundle:
        for name, source in members.items():
            bundle.writestr(zipfile.ZipInfo(name), source, zipfile.ZIP_DEFLATED)
    data = buffer.getvalue()
    return f"colab-persist-{hashlib.sha256(data).hexdigest()[:12]}.zip", data
