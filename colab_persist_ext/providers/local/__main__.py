"""Runs the server of the local runtime whose folder is the one argument."""

import sys
from pathlib import Path

from colab_persist_ext.providers.local.disk import Disk

if __name__ == "__main__":
    # jsonschema's optional IRI checker takes longer to import than the whole server does.
    sys.modules["rfc3987_syntax"] = None  # type: ignore[assignment]
    # Jupyter imports IPython only to look for kernels in its folder, where we put none.
    sys.modules["IPython"] = None  # type: ignore[assignment]
    from colab_persist_ext.providers.local.server import serve

    serve(Disk(Path(sys.argv[1])))
