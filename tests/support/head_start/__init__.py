"""Spares the Python processes of a test run the start-up work that they would all repeat.

A runtime is five processes, most of whose time goes into imports, and the suites start hundreds.
This package runs in each, on any version of Python. The benchmarks and `python -m tests.promises`
do without it.
"""

import gc
import os
import sys

from . import bytecode

_SERVERS = {"colab_persist_ext.providers.local", "standin_jupyter"}
# Our models are tiny, so optimising their compiled code takes far longer than running it.
_PLAIN_COMPILERS = {
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
    "TORCHINDUCTOR_VEC_ISA_OK": "0",
    "XLA_FLAGS": "--xla_backend_optimization_level=0",
}


def install(folder):
    """`folder` is shared by the processes of the run."""
    _end_a_hopeless_install()
    lighten_imports()
    os.environ.update(_PLAIN_COMPILERS)
    bytecode.keep_in(folder)
    if sys.platform == "linux" and _SERVERS.intersection(sys.orig_argv):
        gc.set_threshold(50_000)
        from . import forked_kernels

        forked_kernels.install()


def lighten_imports():
    # Full collections take a fifth of PyTorch's import. Young garbage goes as often as ever.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    sys.modules["rfc3987_syntax"] = None  # An option of jsonschema's that takes a second to load.


def _end_a_hopeless_install():
    """Each supervisor asks pip for its accelerators, and most VMs give pip nowhere to look."""
    is_for_supervisor = any(word.endswith("/colab-persist/libraries") for word in sys.orig_argv)
    if is_for_supervisor and os.environ.get("PIP_NO_INDEX") and "PIP_FIND_LINKS" not in os.environ:
        os._exit(1)
