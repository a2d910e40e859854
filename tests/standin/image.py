"""The software on a VM: Colab's package versions, under a layer for what its user installs."""

import contextlib
import functools
import importlib.metadata
import json
import sys
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.environments import environment, find_python

GUEST = Path(__file__).with_name("guest")
PACKAGES = (
    "cloudpickle==3.1.2",
    "ipykernel==6.17.1",
    "ipython==7.34.0",
    "ipywidgets==7.7.1",
    "jupyter_client==7.4.9",
    "jupyter_server==2.20.0",
    "matplotlib",
    "numpy==2.1.3",
    "pandas==2.2.3",
    "pip",
    "psutil",
    "requests",
    "scikit-learn",
    "tqdm",
    "xxhash",
    "zstandard",
)
_borrowed = []  # Folders of links to our own packages.


def image():
    """The folder of the environment that all VMs share and none changes."""
    ours = "{}.{}".format(*sys.version_info)
    return _image(ours) if _borrowed else _image("3.13", "3.12", "3.11")


@contextlib.contextmanager
def borrowing(names, folder):
    """Meanwhile, new VMs run our version of Python and see these packages of ours.

    This is for PyTorch, which is too large to install twice. `folder` gets links to the packages.
    """
    _borrowed.append(folder)
    try:
        present = importlib.metadata.distributions(path=[str(_packages_of_image())])
        for package in _with_dependencies(names, {each.name for each in present}):
            for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (folder / entry).exists():
                    (folder / entry).symlink_to(package.locate_file(entry))
        yield
    finally:
        _borrowed.remove(folder)


def install_layer(prefix):
    """Make an empty virtual environment that also sees the image, and return its interpreter."""
    shared = _packages_of_image()
    own = prefix / shared.relative_to(image())
    own.mkdir(parents=True)
    lines = (shared, *_borrowed, GUEST, "import standin_filesystem")
    (own / "image.pth").write_text("".join(f"{line}\n" for line in lines))
    _install_colabdep(own)
    (prefix / "pyvenv.cfg").write_text((image() / "pyvenv.cfg").read_text())
    python, pip = prefix / "bin" / "python", prefix / "bin" / "pip"
    python.parent.mkdir()
    for name in ("python", "python3"):
        python.with_name(name).symlink_to((image() / "bin" / "python").resolve())
    pip.write_text(f'#!/bin/sh\nexec "{python}" -m pip "$@"\n')
    pip.chmod(0o755)
    kernel = prefix / "share" / "jupyter" / "kernels" / "python3" / "kernel.json"
    kernel.parent.mkdir(parents=True)
    command = [str(python), "-m", "standin_kernel", "-f", "{connection_file}"]
    kernel.write_text(
        json.dumps({"argv": command, "display_name": "Python 3", "language": "python"})
    )
    return python


def install_drivefs(root, service):
    """Put in place the program that flushes. Like the real one, it needs no Python package."""
    program = root / "opt" / "google" / "drive" / "drive"
    program.parent.mkdir(parents=True)
    python = (image() / "bin" / "python").resolve()
    script = GUEST / "standin_drivefs.py"
    program.write_text(f'#!/bin/sh\nexec "{python}" -I -S "{script}" {service} "$@"\n')
    program.chmod(0o755)


@functools.cache
def _image(*pythons):
    return environment("colab-image", find_python(*pythons), PACKAGES).parents[1]


def _packages_of_image():
    (packages,) = image().glob("lib/python*/site-packages")
    return packages


def _with_dependencies(names, present):
    """Our distributions of these names and all that they need, less those that are present."""
    wanted, seen = list(names), set(present)
    while wanted:
        package = importlib.metadata.distribution(wanted.pop())
        if package.name not in seen:
            seen.add(package.name)
            yield package
            for need in map(Requirement, package.requires or ()):
                if not need.marker or need.marker.evaluate({"extra": ""}):
                    wanted.append(need.name)


def _install_colabdep(packages):
    """A package that `google.colab` imports, in the layer where pip can replace or remove it."""
    files = {
        "colabdep.py": '__version__ = "1.0"\n',
        "colabdep-1.0.dist-info/INSTALLER": "pip\n",
        "colabdep-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: colabdep\nVersion: 1.0\n",
        "colabdep-1.0.dist-info/top_level.txt": "colabdep\n",
    }
    record = "colabdep-1.0.dist-info/RECORD"
    files[record] = "".join(f"{name},,\n" for name in [*files, record])
    for name, text in files.items():
        (packages / name).parent.mkdir(exist_ok=True)
        (packages / name).write_text(text)
