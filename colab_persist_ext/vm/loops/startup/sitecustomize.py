"""Python runs this as a script job starts, since its folder is first on PYTHONPATH.

Unlike a launcher, that leaves the script's `__main__`, arguments and tracebacks as they are.
"""

import importlib
import os
import sys

sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
if sys.version_info[:2] >= (3, 11):  # noqa: UP036 (A job may start any other Python.)
    importlib.import_module("colab_persist_ext.vm.loops.imports").hook_libraries()

_this = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)  # The one that this hides.
except ModuleNotFoundError as error:
    if error.name != __name__:
        raise
    sys.modules[__name__] = _this
