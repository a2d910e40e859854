"""Starts Colab's kernel class, less the debugger and the completer, which are slow to import."""

import gc
import sys

sys.modules.update(debugpy=None, jedi=None)

if __name__ == "__main__":
    del sys.path[0]  # IPython adds the working directory again, behind the standard library.
    gc.disable()
    from ipykernel.kernelapp import IPKernelApp

    application = IPKernelApp.instance(
        kernel_class="google.colab._kernel.Kernel",
        extensions=["google.colab"],
        capture_fd_output=False,
    )
    application.initialize()
    gc.enable()
    application.start()
