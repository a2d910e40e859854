"""Runs a notebook's cells in a process of their own, for a sweep. Its argument is their file."""

import importlib
import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from colab_persist_ext.protocol import layout
from colab_persist_ext.protocol.files import claim_name
from colab_persist_ext.vm.agent.cell_text import CellText
from colab_persist_ext.vm.loops import runs


def main(project: str, codes: list[str], may_fail: list[int], secrets: list[str]) -> bool:
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.enable_gui = lambda gui=None: None  # type: ignore[method-assign]
    text = CellText(shell, layout.current(), project)
    text.install()
    runs.trial.append(os.path.basename(os.environ["COLAB_OUTPUT_DIR"]))
    with suppress(ImportError):
        _replace_colabs_functions({name: os.environ[name] for name in secrets})
    to_run = [(index, code) for index, code in enumerate(codes) if code]
    for number, (index, code) in enumerate(to_run, 1):
        result = shell.run_cell(text.prepare(code, number))
        if not (result.success or index in may_fail):
            return isinstance(result.error_in_exec, SystemExit) and not result.error_in_exec.code
    return True


def _replace_colabs_functions(secrets: dict[str, str]) -> None:
    """They need a kernel. Drive is mounted already, and downloads stay in the trial's folder."""
    auth, drive, files, userdata = (
        vars(importlib.import_module(f"google.colab.{name}"))
        for name in ("auth", "drive", "files", "userdata")
    )

    def get(key: str) -> str:
        if key not in secrets:
            raise userdata["SecretNotFoundError"](key)
        return secrets[key]

    def mount(mountpoint: str, *_: object, **__: object) -> None:
        with suppress(FileExistsError):
            Path(mountpoint).symlink_to(layout.current().drive)

    def download(filename: str) -> None:
        shutil.copyfile(
            filename, claim_name(Path(os.environ["COLAB_OUTPUT_DIR"]), Path(filename).name)
        )

    userdata["get"], drive["mount"], files["download"] = get, mount, download
    auth["authenticate_user"] = lambda *_, **__: None  # The client asked before the sweep began.


if __name__ == "__main__":
    sys.exit(not main(**json.loads(Path(sys.argv[1]).read_bytes())))
