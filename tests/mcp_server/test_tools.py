"""Every tool over stdio, on both providers. The tests share a server, and mostly a runtime."""

import hashlib
import json
from contextlib import ExitStack

import pytest

from tests.mcp_server.agent import serve
from tests.standin import ColabStandIn
from tests.support.sites import Site
from tests.support.waiting import until

WAIT_FOR_GO = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)\n"
PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)


@pytest.fixture(scope="module", params=["local", "cloud"])
def site(request, sandbox, tmp_path_factory):
    with ExitStack() as stack:
        colab = stack.enter_context(ColabStandIn()) if request.param == "cloud" else None
        yield stack.enter_context(Site(tmp_path_factory.mktemp("site") / "home", colab))


@pytest.fixture(scope="module")
def root(site):
    (site.home.parent / "root").mkdir()
    return site.home.parent / "root"


@pytest.fixture(scope="module")
def agent(site, root):
    # One provider through each generation of the protocol.
    with serve(site, root, mode="legacy" if site.colab else "auto") as agent:
        yield agent


@pytest.fixture
def running(agent):
    agent.finish("start_runtime")
    return agent


def durable(site):
    return "drive_flush_confirmed" if site.colab else "local_synced"


def test_looking_at_the_account_rents_nothing(agent, site):
    before = site.machines()
    sign_in, usage = agent.colab_compute_status(), agent.colab_compute_usage()
    assert sign_in["credentials_found"] is sign_in["verified"] is bool(site.colab)
    assert usage["balance"] == (100 if site.colab else None)
    assert [found["endpoint"] for found in agent.colab_compute_sessions()["sessions"]] == before
    assert agent.runtime_status()["active"] is bool(before)
    assert agent.list_checkpoints(project="unheard-of")["checkpoints"] == []
    assert site.machines() == before


def test_a_plan_comes_from_the_manifest_alone(agent, root):
    shards = [{"path": name, "size": 2**30, "sha256": "ab" * 32} for name in ("a", "b")]
    manifest = {"schema": 1, "name": "twins", "version": "1", "shards": shards}
    (root / "twins.json").write_text(json.dumps(manifest), encoding="utf-16")
    plan = agent.plan_dataset(manifest_path="twins.json")
    canonical = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    assert plan["manifest_sha256"] == hashlib.sha256(canonical.encode()).hexdigest()
    assert (plan["shard_count"], plan["total_bytes"], plan["unique_bytes"]) == (2, 2**31, 2**30)
    assert (plan["cache_bytes"], plan["reserve_bytes"]) == (40 * 2**30, 20 * 2**30)
    assert "transfer speed" in plan["not_checked"]
    refusal = agent.refusal("plan_dataset", manifest_path="twins.json", cache_gib=0.5)
    assert "larger than the cache" in refusal


def test_a_runtime_is_an_l4_by_default_and_is_reused(running, site):
    again = running.start_runtime()
    assert (again["active"], again["accelerator"], again["drive_mounted"]) == (True, "L4", True)
    assert "safe_stop and then start_runtime" in running.refusal("start_runtime", gpu="T4")
    (session,) = running.colab_compute_sessions()["sessions"]
    assert (session["managed"], session["runtime"]) == (True, "default")
    assert [session["endpoint"]] == site.machines()
    assert "Setting up L4" in running.progress


def test_cells_keep_variables_and_report_errors_with_their_output(running):
    running.run_code(code="answer = 6")
    assert running.run_code(code="print('is'); answer * 7")["output"] == "is\n42\n"
    failed = running.call("run_code", code="print('so far'); 1 / 0")
    result = failed.structured_content
    assert (failed.is_error, result["error"]) == (True, "ZeroDivisionError: division by zero")
    assert result["output"].startswith("so far\n")
    assert "1 / 0" in result["output"]
    assert "\x1b" not in result["output"]
    assert "untrusted data" in failed.content[0].text.partition("so far")[0]

    slow = running.refusal("run_code", code="import time; time.sleep(600)", timeout_seconds=0.3)
    assert "Raise timeout_seconds" in slow


def test_output_is_bounded_and_plots_are_images(running):
    code = f"""
print("first", "x" * 200_000, "last \\udcff")
for _ in range(7):
    display({{"image/png": "{PIXEL}\\n"}}, raw=True)
"""
    result = running.call("run_code", code=code)
    output = result.structured_content["output"]
    assert len(output) < 33_000
    assert output.startswith("first x")
    assert "characters left out]" in output
    assert "x last " in output
    assert "An earlier image was left out" in output
    images = [(image.mime_type, image.data) for image in result.content[1:]]
    assert images == [("image/png", PIXEL)] * 6


def test_a_long_cell_outlives_its_calls_and_runs_once(running, site):
    code = f"print('begun', file=open('runs', 'a'), flush=True)\n{WAIT_FOR_GO}os.remove('go')"
    abandoned = running.begin("run_code", code=code)
    until(lambda: (site.workspace() / "runs").exists())
    abandoned.cancel()
    waiting = running.run_code(code=code, wait_seconds=0)
    assert (waiting["status"], waiting["in_progress"]) == ("running", True)
    assert "same code" in waiting["next_step"]

    (site.workspace() / "go").touch()
    until(lambda: not running.runtime_status()["work"])
    assert running.run_code(code=code)["status"] == "ok"
    assert (site.workspace() / "runs").read_text() == "begun\n"


def test_a_stuck_cell_can_be_cancelled(running):
    code = "import time; print('stuck', flush=True); time.sleep(600)"
    until(lambda: running.run_code(code=code, wait_seconds=0.1)["output"])
    (work,) = until(lambda: running.runtime_status()["work"])
    assert running.colab_compute_cancel(job_id=work.split()[1])["status"] == "cancelled"
    assert "KeyboardInterrupt" in running.refusal("run_code", code=code)


def test_files_travel_both_ways_and_overwrite_only_when_asked(running, site, root):
    (root / "data").mkdir()
    (root / "data" / "a.txt").write_text("one")
    (root / "data" / "private").symlink_to(site.home / "ledger.sqlite")
    sent = running.upload_files(local_path="data", project="files")
    assert (sent["files"], sent["bytes"], sent["left_out"]) == (1, 3, ["private"])

    (root / "data" / "a.txt").write_text("newer")
    assert "use overwrite" in running.refusal("upload_files", local_path="data", project="files")
    assert "a.txt" in running.refusal("download_files", remote_path="data", project="files")
    running.download_files(remote_path="data/a.txt", project="files")
    assert (root / "a.txt").read_text() == "one"
    running.upload_files(local_path="data", project="files", overwrite=True)
    running.download_files(remote_path="data/a.txt", project="files", overwrite=True)
    assert (root / "a.txt").read_text() == "newer"
    running.download_files(remote_path="data/a.txt", local_path="new/", project="files")
    assert (root / "new" / "a.txt").read_text() == "newer"

    (root / "trap").mkdir()
    (root / "trap" / "a.txt").symlink_to(root.parent / "outside.txt")
    for remote in ("data", "data/a.txt"):
        options = {"local_path": "trap", "project": "files", "overwrite": True}
        assert "leads outside" in running.refusal("download_files", remote_path=remote, **options)
    assert not (root.parent / "outside.txt").exists()


def test_a_long_script_is_joined_followed_and_read_in_pages(running, site, root):
    (root / "long.py").write_text(f"{WAIT_FOR_GO}print('€' * 50_000)")
    call = {"script_path": "long.py", "project": "long", "stop_after": False, "wait_seconds": 0}
    first = running.run_script(**call)
    job_id = first["job_id"]
    assert (first["status"], first["exit_code"], first["checkpoint"]) == ("running", None, None)
    assert running.run_script(**call)["job_id"] == job_id
    assert running.runtime_status()["jobs"][0]["job_id"] == job_id
    for tool in ("safe_stop", "save_workspaces"):
        assert f'end it with colab_compute_cancel(job_id="{job_id}").' in running.refusal(tool)

    (site.workspace("long") / "go").touch()
    ended = running.finish("colab_compute_job", job_id=job_id, wait_seconds=45)
    assert (ended["status"], ended["runtime_cleanup"]) == ("completed", "pending")
    assert ended["output_tail"] == "€" * 21845 + "\n"
    pages, cursor = [], 0
    while cursor < ended["output_bytes"]:
        page = running.colab_compute_job(job_id=job_id, cursor=cursor)
        pages.append(page["output_tail"])
        cursor = page["next_cursor"]
    assert (len(pages), "".join(pages)) == (3, "€" * 50_000 + "\n")
    assert "past the output" in running.refusal("colab_compute_job", job_id=job_id, cursor=10**9)

    (site.workspace("long") / "go").unlink()
    second = running.run_script(**call)["job_id"]  # The first one's end has been reported.
    assert second != job_id
    assert running.colab_compute_cancel(job_id=second)["status"] == "cancelled"


def test_work_is_saved_released_and_restored(running, site, root):
    assert running.prepare_workspace(project="cycle")["checkpoint"] is None
    (root / "cycle").mkdir()
    (root / "cycle" / "version").write_text("one")
    running.upload_files(local_path="cycle/version", project="cycle")
    (early,) = (c for c in running.save_workspaces()["checkpoints"] if c["project"] == "cycle")
    assert early["durability"] == durable(site)
    assert running.runtime_status()["drive_mounted"] is not bool(site.colab)

    (root / "cycle" / "word.py").write_text("WORD = 'two'")
    (root / "cycle" / "main.py").write_text(
        "import sys, word; open('version', 'w').write(word.WORD); print(sys.argv[1:]); sys.exit(3)"
    )
    call = {"project": "cycle", "arguments": ["-x"], "source_directory": "cycle", "request_id": "r"}
    job = running.finish("run_script", script_path="cycle/main.py", **call)
    assert (job["status"], job["exit_code"], job["log_tail"]) == ("failed", 3, "['-x']\n")
    assert (job["checkpoint"]["durability"], job["runtime_cleanup"]) == (durable(site), "verified")
    assert job["next_step"].endswith("A new try needs a new request_id.")
    (root / "cycle" / "main.py").write_text("print('mended')")
    replayed = running.run_script(script_path="cycle/main.py", **call)
    assert replayed["job_id"] == job["job_id"]
    assert replayed["next_step"].startswith("This is a replay: request_id 'r' started job")
    assert site.machines() == []

    listed = running.list_checkpoints(project="cycle")
    snapshots = [found["snapshot"] for found in listed["checkpoints"]]
    assert snapshots.index(job["checkpoint"]["snapshot"]) < snapshots.index(early["snapshot"])
    assert listed["last_known"] is bool(site.colab)
    assert running.runtime_status(project="cycle")["last_checkpoint"]["snapshot"] == snapshots[0]

    running.finish("start_runtime", gpu="cpu")
    restored = running.restore_workspace(project="cycle", snapshot=early["snapshot"])
    assert restored["checkpoint"]["snapshot"] == early["snapshot"]
    assert (site.workspace("cycle") / "version").read_text() == "one"
    assert "not empty" in running.refusal("restore_workspace", project="cycle")
    assert running.prepare_workspace(project="files")["path"].endswith("files")

    if site.colab:
        site.colab.faults.flush_failing = True
        assert "stays up" in running.refusal("safe_stop")
        assert running.runtime_status()["active"]
        site.colab.faults.flush_failing = False
    stopped = running.finish("safe_stop")
    assert {found["durability"] for found in stopped["checkpoints"]} == {durable(site)}
    assert (stopped["runtime_cleanup"], site.machines()) == ("verified", [])


def test_an_ephemeral_job_has_a_runtime_of_its_own(agent, site):
    before = site.machines()
    code = "import os; print(os.path.exists('../../drive/MyDrive'), 6 * 7)"
    job = agent.colab_compute_start(code=code, request_id="first")
    assert (job["status"], job["runtime_cleanup"]) == ("queued", "pending")
    replayed = agent.colab_compute_start(code=code, request_id="first")
    assert (replayed["job_id"], "a replay" in replayed["notes"][0]) == (job["job_id"], True)
    assert job["job_id"] in agent.refusal("colab_compute_start", code="pass")

    ended = agent.finish("colab_compute_job", job_id=job["job_id"], wait_seconds=45)
    assert (ended["status"], ended["exit_code"]) == ("completed", 0)
    assert (ended["output_tail"], ended["checkpoint"]) == ("False 42\n", None)
    assert (ended["runtime_cleanup"], site.machines()) == ("verified", before)
    assert agent.colab_compute_cancel(job_id=job["job_id"])["status"] == "completed"
    private = site.home / "jobs" / job["job_id"]
    assert {path.stat().st_mode & 0o077 for path in (private, *private.iterdir())} == {0}
