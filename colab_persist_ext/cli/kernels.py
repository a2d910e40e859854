"""The commands for the Jupyter kernel."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from colab_persist_ext.cli.terminal import Answer, Terminal
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.manager.arguments import check_name
from colab_persist_ext.presentation.options import hardware_of, wait_of
from colab_persist_ext.providers.hardware import Hardware

if TYPE_CHECKING:
    from colab_persist_ext.manager.session import SessionManager


def kernel_install(options: Namespace, manager: SessionManager, terminal: Terminal) -> Answer:
    """Add a Jupyter kernel whose cells run on Colab."""
    from colab_persist_ext.kernel.spec import install_spec

    hardware = hardware_of(options, manager.accelerator) or Hardware.parse(manager.accelerator)
    chosen = {
        "--project": options.project and check_name("project", options.project),
        "--runtime": options.runtime != "default" and check_name("runtime", options.runtime),
        "--provider": options.provider and check_name("provider", options.provider),
    }
    flags = [f"{flag}={value}" for flag, value in chosen.items() if value]
    if not all(name.isidentifier() for name in options.secret):
        raise InvalidRequestError("Give --secret the name of an environment variable.")
    flags += [f"--secret={name}" for name in options.secret]
    flags += [f"--wait={wait_of(options):.0f}"] * bool(options.wait)
    name, title = install_spec(hardware, list(filter(None, chosen.values())), flags)
    text = f'Installed the kernel {name}. Choose "{title}" in JupyterLab or VS Code.'
    return Answer({"name": name, "display_name": title}, text)


def kernel_remove(options: Namespace, manager: SessionManager, terminal: Terminal) -> Answer:
    """Remove such a kernel. Its projects stay."""
    from colab_persist_ext.kernel.spec import remove_spec

    remove_spec(options.name)
    return Answer({"name": options.name}, f"Removed the kernel {options.name}.")
