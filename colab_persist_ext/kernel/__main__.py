"""Takes `-f CONNECTION_FILE`, and the options of `%colab_use`."""

from pathlib import Path
from typing import Any

from ipykernel.kernelapp import IPKernelApp

from colab_persist_ext.kernel.lifetime import KernelLifetime
from colab_persist_ext.notebook import load
from colab_persist_ext.notebook.arguments import Parser
from colab_persist_ext.notebook.default_magics import DEFAULTS
from colab_persist_ext.presentation.flags import Flag


def main() -> None:
    parser = Parser("kernel", DEFAULTS, Flag("--provider"))
    options, theirs = parser.parse_known_args()
    application = IPKernelApp.instance()
    application.initialize(theirs)
    shell: Any = application.shell
    shell.extension_manager.load_extension("colab_persist_ext")
    context = load(shell)
    if options.provider:
        context.manager.provider = options.provider
    context.choose("kernel", options)
    context.is_automatic = True
    KernelLifetime(context, Path(application.abs_connection_file)).install(application.kernel)
    application.start()


if __name__ == "__main__":
    main()
