"""Adds the kernel to Jupyter's list, and takes it out."""

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from jupyter_client.kernelspec import KernelSpecManager

from colab_persist_ext.errors import ColabPersistError, InvalidRequestError
from colab_persist_ext.providers.hardware import Hardware

_MARK = "colab_persist"


def install_spec(
    hardware: Hardware, qualifiers: Sequence[str], flags: Sequence[str]
) -> tuple[str, str]:
    """Install the kernel, and return its name and the title that menus show.

    `qualifiers`, such as a project's name, tell it from other kernels for the same hardware.
    """
    words = ["colab", *hardware.name.split(","), *["high-mem"] * hardware.high_mem, *qualifiers]
    name, title = "-".join(words).lower(), " · ".join([f"Colab {hardware}", *qualifiers])
    start = [sys.executable, "-P", "-m", str(__package__), "-f", "{connection_file}"]
    spec = {
        "argv": [*start, *hardware.flags.split(), *flags],
        "display_name": title,
        "language": "python",
        "metadata": {"debugger": False, _MARK: True},
    }
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.json").write_text(json.dumps(spec, indent=1))
            KernelSpecManager().install_kernel_spec(folder, name, user=True)
    except OSError as error:
        raise ColabPersistError(f"Cannot install the kernel: {error}. Check that folder.") from None
    return name, title


def installed_specs() -> list[str]:
    specs = KernelSpecManager().get_all_specs()
    return [key for key, found in specs.items() if _MARK in found["spec"].get("metadata", {})]


def remove_spec(name: str) -> None:
    ours = installed_specs()
    if name.lower() not in ours:
        known = f"Choose from {', '.join(sorted(ours))}." if ours else "None is installed."
        raise InvalidRequestError(f"There is no Colab kernel {name!r}. {known}")
    KernelSpecManager().remove_kernel_spec(name.lower())
