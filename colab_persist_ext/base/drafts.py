"""Replacing a file in one step, so that no reader and no crash finds half of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path, mode: int = 0o600) -> Iterator[BinaryIO]:
    # A name may have 255 bytes, and a character takes up to four.
    draft = path.with_name(f"{path.name[:48]}.{os.urandom(4).hex()}.partial")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, text: str, mode: int = 0o600) -> None:
    with replacing(path, mode) as file:
        file.write(text.encode())
