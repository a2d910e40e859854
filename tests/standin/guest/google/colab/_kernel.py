import importlib
import os

from google.colab._shell import Shell
from ipykernel.ipkernel import IPythonKernel

# Colab always has these loaded. Here they would slow the start of hundreds of kernels.
if os.environ.get("STANDIN_FULL_IMPORTS") == "1":
    for name in ("numpy", "PIL.Image", "matplotlib", "ipywidgets"):
        importlib.import_module(name)


class Kernel(IPythonKernel):
    def _shell_class_default(self):
        return Shell
