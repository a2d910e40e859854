"""The tool list and the refusals, none of which needs a runtime."""

import json
import shutil
import subprocess
from pathlib import Path

import filelock
import pytest

from tests.mcp_server.agent import SERVER, serve
from tests.support.environments import CACHE, install, unavailable

TYPESCRIPT_SDK = "1.32.3"
REQUIRED = object()
# Each tool's leading arguments, with their defaults.
TOOLS = {
    "runtime_status": {},
    "start_runtime": {"gpu": None},
    "prepare_workspace": {"project": "default"},
    "run_script": {
        "script_path": REQUIRED,
        "project": "default",
        "arguments": None,
        "source_directory": None,
        "checkpoint_seconds": 60,
        "stop_after": True,
        "wait_seconds": 45,
    },
    "list_checkpoints": {"project": "default"},
    "restore_workspace": {"project": "default", "snapshot": "latest"},
    "save_workspaces": {},
    "safe_stop": {},
    "plan_dataset": {"manifest_path": REQUIRED, "cache_gib": 40, "reserve_gib": 20},
    "colab_compute_status": {},
    "colab_compute_usage": {},
    "colab_compute_sessions": {},
    "colab_compute_start": {"code": REQUIRED, "accelerator": "cpu", "timeout_seconds": 120},
    "colab_compute_job": {"job_id": REQUIRED},
    "colab_compute_cancel": {"job_id": REQUIRED},
    "run_code": {"code": REQUIRED, "project": "default"},
    "restart_kernel": {"project": "default"},
    "list_projects": {},
    "run_sweep": {"script_path": REQUIRED, "grid": REQUIRED},
    "list_files": {"path": ""},
    "list_variables": {"project": "default"},
    "upload_files": {"local_path": REQUIRED},
    "download_files": {"remote_path": REQUIRED},
}


@pytest.fixture(scope="module")
def agent(shared_local):
    """Its roots are the folder around the manager's home, and `extra` elsewhere."""
    root = shared_local.home.parent
    extra = root.with_name(f"{root.name}-extra")
    extra.mkdir()
    (extra / "job.py").write_text("pass")
    (root / "job.py").write_text("pass")
    (root / "link").symlink_to(root.parent)
    with serve(shared_local, extra, "--root", root, "--root", extra) as agent:
        agent.extra = extra
        yield agent


def test_the_tools_have_their_names_arguments_and_schemas(agent):
    tools = agent.tools()
    assert tools.keys() == TOOLS.keys()
    for name, wanted in TOOLS.items():
        arguments = tools[name].input_schema["properties"]
        defaults = [(key, found.get("default", REQUIRED)) for key, found in arguments.items()]
        assert defaults[: len(wanted)] == list(wanted.items())
        assert REQUIRED not in dict(defaults[len(wanted) :]).values()
        assert "in_progress" in tools[name].output_schema["properties"]
        assert tools[name].description.endswith(".")
    assert "safe_stop" in agent.client.instructions


def test_the_definitions_are_short(agent):
    tools = [
        t.model_dump(mode="json", by_alias=True, exclude_none=True) for t in agent.tools().values()
    ]
    assert len(json.dumps(tools)) < 30_000


def test_annotations_tell_reading_from_adding_from_destroying(agent):
    hints = {name: tool.annotations for name, tool in agent.tools().items()}
    assert {name for name in hints if hints[name].read_only_hint} == {
        *("runtime_status", "list_checkpoints", "plan_dataset", "colab_compute_job"),
        *("colab_compute_status", "colab_compute_usage", "colab_compute_sessions"),
        *("list_files", "list_projects", "list_variables"),
    }
    assert {name for name in hints if hints[name].destructive_hint is False} == {
        *("start_runtime", "prepare_workspace", "restore_workspace", "save_workspaces")
    }
    assert {name for name in hints if hints[name].idempotent_hint is False} == {
        *("run_code", "run_script", "colab_compute_start", "restart_kernel", "run_sweep")
    }
    assert {name for name in hints if not hints[name].open_world_hint} == {"plan_dataset"}


@pytest.mark.parametrize(
    ("tool", "arguments", "words"),
    [
        ("run_code", {"code": "1"}, "Start it with start_runtime."),
        ("run_script", {"script_path": "job.py"}, "Start it with start_runtime."),
        ("prepare_workspace", {}, "Start it with start_runtime."),
        ("restore_workspace", {}, "Start it with start_runtime."),
        ("save_workspaces", {}, "Start it with start_runtime."),
        ("upload_files", {"local_path": "job.py"}, "Start it with start_runtime."),
        ("download_files", {"remote_path": "a"}, "Start it with start_runtime."),
        ("start_runtime", {"gpu": "V100"}, "Choose from CPU, T4"),
        ("start_runtime", {"gpu": ""}, "Choose from CPU, T4"),
        ("start_runtime", {"accelerator": "cpu"}, "no argument 'accelerator'. It takes gpu"),
        ("colab_compute_start", {"code": "1", "accelerator": "TPU"}, "Unknown hardware 'TPU'"),
        ("colab_compute_start", {"code": "1", "timeout_seconds": 901}, "at most 900 s"),
        ("colab_compute_job", {"job_id": "theirs"}, "runtime_status lists them"),
        ("colab_compute_job", {"job_id": "theirs", "wait_seconds": 1e-9}, "no job 'theirs'"),
        ("colab_compute_cancel", {"job_id": "theirs"}, "no job 'theirs' of ours"),
        ("list_checkpoints", {"project": "../up"}, "not a project name"),
        ("run_script", {"script_path": "missing.py"}, "no script at"),
        ("run_script", {"script_path": "../job.py"}, "outside the allowed roots"),
        ("run_script", {"script_path": "job.py", "source_directory": "link"}, "outside the"),
        ("plan_dataset", {"manifest_path": "link/a.json"}, "outside the allowed roots"),
        ("plan_dataset", {"manifest_path": "a\0b"}, "Cannot use the path"),
        ("upload_files", {"local_path": "link"}, "outside the allowed roots"),
        ("upload_files", {"local_path": "home/ledger.sqlite"}, "holds the sign-in"),
        ("upload_files", {"local_path": "."}, "holds the sign-in"),
        ("upload_files", {"local_path": "job.py", "remote_path": "/a"}, "not inside the workspace"),
        ("download_files", {"remote_path": "a", "local_path": "link/a"}, "outside the allowed"),
        ("download_files", {"remote_path": "../a"}, "not inside the workspace"),
    ],
)
def test_a_refusal_names_the_next_step_and_rents_nothing(
    agent, shared_local, tool, arguments, words
):
    refusal = agent.refusal(tool, **arguments)
    assert words in refusal
    assert "%colab" not in refusal
    assert shared_local.machines() == []


def test_every_root_is_allowed(agent):
    refusal = agent.refusal("run_script", script_path=str(agent.extra / "job.py"))
    assert refusal.startswith("NoRuntimeError")


def test_the_typescript_sdk_accepts_the_tools_and_their_results(local, tmp_path):
    if not (shutil.which("node") and shutil.which("npm")):
        unavailable("needs node and npm")
    folder = CACHE / f"mcp-typescript-{TYPESCRIPT_SDK}"
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "complete").exists():
            package = f"@modelcontextprotocol/sdk@{TYPESCRIPT_SDK}"
            install("npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit", package)
            (folder / "complete").touch()
    (tmp_path / "node_modules").symlink_to(folder / "node_modules")
    client = shutil.copy(Path(__file__).with_name("typescript_client.mjs"), tmp_path)

    printed = subprocess.check_output(["node", client, *SERVER], env=local.environment())
    seen = json.loads(printed)
    assert set(seen["tools"]) == TOOLS.keys()
    assert seen["status"]["active"] is False
    assert seen["refusal"]["isError"] is True
