"""The package as a user gets it, away from this checkout."""

import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from mcp import StdioServerParameters

from tests.mcp_server.agent import connect
from tests.support.environments import unavailable, uv
from tests.support.sites import Site

pytestmark = pytest.mark.slow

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
        "given = 7",
        "%%colab_run --gpu L4 -i given\\nanswer = 42; open('file', 'w').write('kept');",
        "%colab_status",
        "%colab_stop",
        "%%colab_run --stop\\nprint(open('file').read(), answer, given)",
        "%colab_mcp",
        "%colab_mcp --stop",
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


def installed(tmp_path, package, *options):
    source, venv = tmp_path / "source", tmp_path / "venv"
    for name in ("colab_persist_ext", "jupyter-config"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    uv("venv", "--python", sys.executable, venv)
    uv("pip", "install", "--python", venv, package(source), *options)
    shutil.rmtree(source)
    return venv


def run_main_job(venv, site):
    options = {"env": site.environment(), "cwd": venv.parent, "text": True}
    shown = subprocess.check_output([venv / "bin" / "python", "-c", MAIN_JOB], **options)
    assert shown.count("Cleanup verified") == 2
    assert "\nkept 42 7\n" in shown
    assert shown.strip().splitlines()[-1].startswith(str(venv))
    return subprocess.check_output([venv / "bin" / "colab-persist", "checkpoints"], **options)


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_installed_copy_runs_the_main_job(package, local, tmp_path):
    assert "on this computer" in run_main_job(installed(tmp_path, package), local)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_lowest_versions_that_are_allowed_work(local, colab, tmp_path):
    # A wheel's dependencies count as direct only if they are named beside it.
    lowest = "--resolution", "lowest-direct", "-r", ROOT / "pyproject.toml"
    venv = installed(tmp_path, as_wheel, *lowest)
    (mcp,) = metadata.distributions(name="mcp", path=[str(*venv.glob("lib/*/site-packages"))])
    assert f'"mcp>={mcp.version.removesuffix(".0")},' in (ROOT / "pyproject.toml").read_text()

    assert "on this computer" in run_main_job(venv, local)
    with Site(tmp_path / "cloud", colab) as cloud:
        assert "on Drive, confirmed" in run_main_job(venv, cloud)
    server = StdioServerParameters(
        command=str(venv / "bin" / "colab-persist"), args=["mcp"], env=local.environment(), cwd=venv
    )
    with connect(server) as agent:
        agent.finish("start_runtime")
        assert agent.finish("run_code", code="print(answer)")["output"] == "42\n"
        assert "no argument" in agent.refusal("safe_stop", discard=True)
        assert "is not running" in agent.refusal("prepare_workspace", runtime="other")
        assert agent.finish("safe_stop")["runtime_cleanup"] == "verified"
