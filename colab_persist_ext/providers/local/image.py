"""Sets up a local runtime's folder, with a Python that sees our packages and installs its own."""

import json
import os
import site
import sys
import sysconfig
import venv
import zlib
from contextlib import suppress
from pathlib import Path

import platformdirs

from colab_persist_ext.providers.local.disk import MARKER, Disk

# Only these environment variables are passed on. Colab would not have the others, and a rehearsal
# should show that.
_INHERITED = (
    *("HOME", "USER", "LOGNAME", "SHELL", "LANG", "LC_", "TZ", "PATH", "PYTHONPATH", "PIP_"),
    *("LD_LIBRARY_PATH", "DYLD_", "CUDA_", "NVIDIA_", "OMP_", "OPENBLAS_", "MKL_"),
    *("SSL_CERT_", "REQUESTS_CA_", "CURL_CA_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
    *("HF_ENDPOINT", "HF_HUB_"),  # How to reach the model hub. Its token is a secret.
)


def install_image(disk: Disk) -> dict[str, str]:
    """Fill a new disk, and return the environment of its processes."""
    disk.path.mkdir(mode=0o700)
    (disk.root / "content").mkdir(parents=True)
    (disk.path / "tmp").mkdir()
    disk.short_tmp.symlink_to(disk.path / "tmp")
    home = disk.path.parents[1]
    (home / "drive" / "MyDrive").mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (home / "drive" / "My Drive").symlink_to("MyDrive")
    # Not in `home`, whose path may have spaces, which commands in notebooks do not expect.
    links = platformdirs.user_cache_path("colab-persist-ext") / f"{zlib.crc32(bytes(home)):x}"
    python = _overlay_python(disk.path / "python")
    kernel = disk.path / "jupyter" / "kernels" / "python3"
    kernel.mkdir(parents=True)
    command = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": command, "display_name": "Python 3", "language": "python"}
    (kernel / "kernel.json").write_text(json.dumps(spec))
    inherited = {k: v for k, v in os.environ.items() if k.upper().startswith(_INHERITED)}
    return inherited | {
        MARKER: str(disk.path),
        "PATH": os.pathsep.join(
            [str(python.parent), os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")]
        ),
        "VIRTUAL_ENV": str(python.parent.parent),
        "TMPDIR": str(disk.short_tmp),
        "IPYTHONDIR": str(disk.path / "ipython"),
        "JUPYTER_PATH": str(disk.path / "jupyter"),
        "JUPYTER_DATA_DIR": str(disk.path / "jupyter"),
        "JUPYTER_NO_CONFIG": "1",
        "COLAB_CONTENT_LINKS": str(links),
    }


def _overlay_python(folder: Path) -> Path:
    """A virtual environment that can import our packages. pip installs only inside it."""
    venv.create(folder, symlinks=True)
    ours = [*site.getsitepackages(), site.getusersitepackages()]
    lines = [f"import site; site.addsitedir({path!r})\n" for path in ours if path in sys.path]
    packages = sysconfig.get_path("purelib", "venv", {"base": folder, "platbase": folder})
    Path(packages, "host.pth").write_text("".join(lines))
    Path(packages, "google").mkdir()
    Path(packages, "google", "colab").symlink_to(Path(__file__).with_name("google_colab"))
    pip = folder / "bin" / "pip"
    pip.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m pip "$@"\n')
    pip.chmod(0o755)
    pip.with_name("pip3").symlink_to("pip")
    return folder / "bin" / "python"
