"""A stand-in for a GPU. `build` compiles it, and a process that imports `capped` then has it."""

import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import filelock

from tests.support.environments import CACHE, unavailable

_HERE = Path(__file__).parent


def build():
    """The folder to put on PYTHONPATH."""
    torch = importlib.util.find_spec("torch")
    if not (torch and shutil.which("g++") and sys.platform == "linux"):
        unavailable("needs Linux, PyTorch and g++")
    root, source = Path(torch.origin).parent, _HERE / "capped.cpp"
    recipe = source.read_text() + importlib.metadata.version("torch")
    folder = CACHE / f"device-{hashlib.sha256(recipe.encode()).hexdigest()[:10]}"
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if not (library := folder / "libcapped.so").exists():
            options = "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"
            subprocess.run(
                ["g++", source, *options, "-lc10", "-ltorch_cpu", "-o", library], check=True
            )
        shutil.copy(_HERE / "capped.py", folder)
    return folder
