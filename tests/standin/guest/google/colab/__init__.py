"""The parts of `google.colab` that a client notices. Only a kernel pays for importing IPython."""

import colabdep  # noqa: F401  (stands for the many packages that the real one cannot do without)
from google.colab import auth, drive, files, output, runtime

__all__ = ["auth", "drive", "files", "output", "runtime"]


def load_ipython_extension(shell):
    shell.register_magic_function(lambda line: shell.system(f"pip {line}"), "line", "pip")
