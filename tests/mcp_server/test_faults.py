"""A person who has yet to consent, a server that dies, and a Colab that misbehaves."""

import threading

import pytest
import requests

from colab_persist_ext.mcp_server import operations
from colab_persist_ext.mcp_server.server import Server
from tests.mcp_server.agent import connect, serve, server_in
from tests.standin.faults import Consent
from tests.support.sites import Site
from tests.support.waiting import until


@pytest.fixture
def listing(control_plane, tmp_path):
    """A site whose machines are only entries in Colab's listing."""
    with Site(tmp_path / "home", control_plane) as site:
        yield site


@pytest.mark.slow
def test_consent_goes_to_the_person_and_a_killed_server_loses_no_job(cloud, tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, time\nprint('begun')\nwhile not os.path.exists('go'): time.sleep(0.02)"
    )
    cloud.colab.faults.consent = Consent.BY_LINK
    with serve(cloud, tmp_path) as agent:
        asked = agent.start_runtime(gpu="t4")
        assert (asked["active"], asked["accelerator"], asked["drive_mounted"]) == (
            True,
            "T4",
            False,
        )
        assert "Ask the person" in asked["next_step"]
        requests.get(asked["consent_url"]).raise_for_status()
        until(lambda: agent.runtime_status()["drive_mounted"])  # With no further call to start.

        job = agent.run_script(script_path="job.py", wait_seconds=0, request_id="training")
        server_in(tmp_path).kill()

    with serve(cloud, tmp_path) as agent:
        again = agent.run_script(script_path="job.py", wait_seconds=0, request_id="training")
        assert (again["job_id"], again["status"]) == (job["job_id"], "running")

    with serve(cloud, tmp_path) as agent:
        (cloud.workspace() / "go").touch()
        until(lambda: not cloud.machines())
        # Had the runtime released itself unwatched, the status would be unknown.
        ended = agent.colab_compute_job(job_id=job["job_id"])
    assert (ended["status"], ended["output_tail"]) == ("completed", "begun\n")
    assert ended["checkpoint"]["durability"] == "drive_flush_confirmed"
    assert (ended["runtime_cleanup"], cloud.colab.allocations) == ("verified", 1)


def test_a_call_returns_its_state_when_colab_outlasts_the_limit(listing, tmp_path, monkeypatch):
    monkeypatch.setattr(operations, "_LIMIT_SECONDS", 0.1)
    answering = threading.Event()
    listing.colab.on_message = lambda request: answering.wait(60)
    with connect(Server(listing.manager(), [tmp_path])) as agent:
        first, second = agent.colab_compute_usage(), agent.colab_compute_usage()
        answering.set()
        assert (first["in_progress"], first["balance"], first["notes"]) == (True, None, [])
        assert "joined an earlier one" in second["notes"][0]
        assert agent.finish("colab_compute_usage")["balance"] == 100


def test_the_next_server_releases_what_a_closed_one_had_asked_for(listing, tmp_path):
    colab = listing.colab
    theirs = colab.add_unmanaged_vm()
    colab.faults.assign_reply_held = True
    with serve(listing, tmp_path) as agent:
        job_id = agent.colab_compute_start(code="pass")["job_id"]
        until(lambda: colab.allocations)
    colab.faults.assign_reply_held = False

    with serve(listing, tmp_path) as agent:
        until(lambda: colab.vms == [theirs])
        ended = agent.colab_compute_job(job_id=job_id)
        (session,) = agent.colab_compute_sessions()["sessions"]
    assert (ended["status"], ended["runtime_cleanup"]) == ("interrupted", "verified")
    assert (session["endpoint"], session["managed"]) == (theirs.endpoint, False)


def test_an_allocation_that_cannot_be_identified_blocks_others_until_it_is_gone(listing, tmp_path):
    colab = listing.colab
    theirs = colab.add_unmanaged_vm()
    colab.faults.assign_reply_lost = True
    with serve(listing, tmp_path, provision_seconds=1, release_seconds=0.5) as agent:
        job_id = agent.colab_compute_start(code="pass")["job_id"]
        ended = agent.finish("colab_compute_job", job_id=job_id, wait_seconds=45)
        assert (ended["status"], ended["runtime_cleanup"]) == ("failed", "unverified")
        evidence = agent.colab_compute_cancel(job_id=job_id)["sessions"]
        assert [session["endpoint"] for session in evidence] == [theirs.endpoint]
        colab.faults.assign_reply_lost = False
        assert "no other is started" in agent.refusal("colab_compute_start", code="pass")
        assert "no other is started" in agent.refusal("start_runtime")

        colab.deliver_late_vms()
        colab.faults.release_ignored = True
        stuck = agent.colab_compute_cancel(job_id=job_id)
        assert (stuck["runtime_cleanup"], len(stuck["sessions"])) == ("unverified", 2)
        colab.faults.release_ignored = False
        assert agent.colab_compute_cancel(job_id=job_id)["runtime_cleanup"] == "verified"
        assert colab.vms == [theirs]

        colab.faults.sign_in_revoked = True
        colab.expire_tokens()
        sign_in = agent.colab_compute_status()
        assert (sign_in["credentials_found"], sign_in["verified"]) == (True, False)
        assert "colab-persist login" in agent.refusal("colab_compute_start", code="pass")


@pytest.mark.slow
def test_the_next_server_releases_a_runtime_that_a_killed_one_was_starting(cloud, tmp_path):
    cloud.colab.faults.consent = Consent.WITHHELD
    with serve(cloud, tmp_path) as agent:
        assert agent.start_runtime()["drive_mounted"] is False
        server_in(tmp_path).kill()
    assert cloud.machines()
    with serve(cloud, tmp_path):
        until(lambda: not cloud.machines())
