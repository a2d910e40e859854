"""Earlier releases' own code, for tests of what they left behind."""

import json
import subprocess
import sys
import tarfile
from io import BytesIO
from pathlib import Path

from tests.standin.switches import TRANSPARENT
from tests.support.environments import unavailable

FIRST, SECOND = "201aaba", "228d644"  # They speak versions 1 and 2 of the protocol.
# The first client left out fields of an upload which Colab's own send, and the stand-in insists on.
_UPLOADS = """
import base64
from colab_persist_ext.jupyter.server import JupyterServer
def upload(self, path, data):
    fields = {"name": path.rpartition("/")[2], "path": path, "chunk": 1, "type": "file"}
    content = {"format": "base64", "content": base64.b64encode(data).decode()}
    self._request("PUT", f"api/contents/{path}", json=fields | content)
JupyterServer.upload = upload
"""


def check_out(folder, commit=FIRST):
    command = ["git", "archive", commit, "colab_persist_ext"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if done.returncode:
        unavailable(f"needs a clone that has commit {commit}")
    with tarfile.open(fileobj=BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def run_released(checkout, site, code, **settings):
    """Run code that has that release's `manager`. Returns what it prints."""
    if site.colab:  # Their cells need more than the plainest proxy carries.
        site.colab.faults.set_proxy(TRANSPARENT)
    arguments = json.dumps(site.settings | settings)
    start = (
        "import colab_persist_ext as released, json, os\n"
        "assert released.__file__.startswith(os.getcwd())\n"
        f"manager = released.SessionManager(**json.loads({arguments!r}))\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", _UPLOADS + start + code],
        cwd=checkout,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
