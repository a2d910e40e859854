"""A small `google.colab` for local runtimes, so that Colab's notebooks can be rehearsed.

A runtime imports it under that name. In a cell, the agent replaces what needs a client.
"""

from . import auth, drive, errors, files, output, runtime, userdata

__all__ = ["auth", "drive", "errors", "files", "output", "runtime", "userdata"]
