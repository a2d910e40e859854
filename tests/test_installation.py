"""The package as a user gets it, away from this checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.environments import unavailable, uv

ROOT = Path(__file__).parents[1]
# With no %load_ext, since the wheel's own configuration loads the magics on first use.
MAIN_JOB = """
import sys
from jupyter_client.manager import start_new_kernel

def show(message):
    content = message["content"]
    print(content.get("text") or content.get("data", {}).get("text/plain", ""))

manager, client = start_new_kernel()
try:
    for cell in [
        "%%colab_run --gpu L4\\nopen('file', 'w').write('kept');",
        "%colab_stop",
        "%%colab_run --stop\\nprint(open('file').read())",
        "import colab_persist_ext; print(colab_persist_ext.__file__)",
    ]:
        reply = client.execute_interactive(cell, timeout=120, output_hook=show)
        if reply["content"]["status"] != "ok":
            sys.exit(cell)
finally:
    manager.shutdown_kernel(now=True)
"""


def as_wheel(source):
    uv("build", "--wheel", source)
    return next(source.glob("dist/*.whl"))


def as_git_url(source):
    if not shutil.which("git"):
        unavailable("needs git")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "All of it"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_installed_copy_runs_the_main_job(package, local, tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    for name in ("colab_persist_ext", "jupyter-config"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    uv("venv", "--python", sys.executable, venv)
    uv("pip", "install", "--python", venv, package(source))
    shutil.rmtree(source)

    options = {"env": local.environment(), "cwd": tmp_path, "text": True}
    shown = subprocess.check_output([venv / "bin" / "python", "-c", MAIN_JOB], **options)
    assert shown.count("Cleanup verified") == 2
    assert "\nkept\n" in shown
    assert shown.strip().splitlines()[-1].startswith(str(venv))
    listed = subprocess.check_output([venv / "bin" / "colab-persist", "checkpoints"], **options)
    assert "local_synced" in listed
