"""Signing in, and the doctor."""

import subprocess
import sys
from importlib import metadata

import pytest
import requests

from tests.standin.faults import Refusal
from tests.standin.switches import TRANSPARENT
from tests.support.sites import Site

ABILITIES = {  # What each check says with it, and without it.
    "Pings": ("answers a websocket's ping", "answers no ping"),
    "Metadata": ("keeps a message's metadata", "drops metadata"),
    "Request metadata": ("keeps", "drops"),
    "Reply keys": ("keeps", "drops"),
    "Binary frames": ("carries binary", "carries no binary"),
    "Control channel": ("carries", "drops"),
    "Comms": ("carries", "drops"),
    "Expressions": ("carries", "does not carry"),
    "File sizes": ("has sizes", "has no sizes"),
}


@pytest.fixture
def account(control_plane, tmp_path):
    with Site(tmp_path / "home", control_plane) as site:
        yield site


def outcomes(ran):
    return {check["name"]: check["outcome"] for check in ran.json["checks"]}


def details(ran):
    return {check["name"]: check["detail"] for check in ran.json["checks"]}


def test_login_relays_the_link_and_the_doctor_sees_the_result(command, account, tmp_path):
    nobody = command(account, "doctor --json", credentials="")
    assert (nobody.code, outcomes(nobody)["Sign-in file"]) == (1, "failed")
    assert "colab-persist login" in nobody.out

    client = account.colab.write_client_file(tmp_path / "client.json")
    with subprocess.Popen(
        [sys.executable, "-m", "colab_persist_ext", "login", "--client-file", client],
        env=account.environment(credentials=""),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as login:
        requests.get(next(w for line in login.stdout for w in line.split() if "://" in w))
        assert "Signed in" in login.communicate("\n")[0]
    assert command(account, "doctor", credentials="").code == 0


def test_the_doctor_tells_a_file_from_an_accepted_sign_in(command, account):
    account.colab.add_unmanaged_vm()
    healthy = command(account, "doctor")
    assert healthy.code == 0
    for finding in ("A file exists", "Google accepted it", "100.00 compute units", "1 unmanaged"):
        assert finding in healthy.out

    account.colab.faults.sign_in_revoked = True
    revoked = command(account, "doctor --live --json")
    found = outcomes(revoked)
    assert (revoked.code, found["Sign-in file"], found["Sign-in accepted"]) == (1, "ok", "failed")
    assert account.colab.allocations == 0


def test_status_tells_a_file_from_an_accepted_sign_in(command, account):
    assert "Sign-in: accepted by Google. Balance: 100" in command(account, "status").out
    assert "Sign-in: none." in command(account, "status", credentials="").out
    account.colab.faults.sign_in_revoked = True
    revoked = command(account, "status").out
    assert "Sign-in: a file exists, but Google has not accepted it. Balance: unknown" in revoked
    assert "expired or was revoked" in revoked


def test_the_doctor_names_a_bad_setting(command, local):
    ran = command(local, "doctor", accelerator="V100")
    assert ran.code == 1
    assert "Unknown hardware 'V100'" in ran.out


@pytest.mark.slow
def test_a_live_check_runs_the_cycle_and_reports_nothing_private(command, cloud, tmp_path):
    cloud.colab.faults.set_proxy(TRANSPARENT)
    theirs = cloud.colab.add_unmanaged_vm(server=False)
    ran = command(cloud, "doctor --live --unwatched 0.03 --json")
    cycle = ["Start", "Cell", "Job", "Save", "Restore"]
    assumed = ["Listing", *ABILITIES, "Reconnect", "Large files", "Busy kernel", "Self-release"]
    assumed += ["Keep-alive", "Account", "Secrets", "Remount", "Unwatched job"]
    steps = dict(list(outcomes(ran).items())[-25:])
    assert [name for name, texts in ABILITIES.items() if texts[0] not in details(ran)[name]] == []
    assert "was not refused" in details(ran)["Keep-alive"]
    assert steps == dict.fromkeys([*cycle, *assumed, "Release"], "ok"), ran.out
    assert "came back by /files" in ran.out
    assert "keeps a message's metadata" in ran.out
    assert "A CPU runtime" in ran.out
    assert "drive_flush_confirmed" in ran.out
    assert (ran.code, cloud.colab.allocations, cloud.colab.vms) == (0, 1, [theirs])
    endpoints = [vm.endpoint for vm in cloud.colab.all_vms]
    private = [*cloud.colab.secrets, *endpoints, str(tmp_path), str(cloud.colab.credentials)]
    assert [text for text in private if text in ran.out + ran.err] == []


@pytest.mark.slow
def test_a_live_check_names_each_assumption_that_does_not_hold(command, cloud):
    colab = cloud.colab

    def reclaim_once_unwatched(message):
        script = next((vm.content / "workspaces/doctor-drive/sleep.py" for vm in colab.vms), None)
        is_listing = getattr(message, "path", "") == "/tun/m/assignments"
        if is_listing and script and script.exists() and "sleep(3.0)" in script.read_text():
            colab.vm.reclaim()

    colab.on_message = reclaim_once_unwatched
    ran = command(cloud, "doctor --live --unwatched 0.05 --json")
    assert [name for name, found in outcomes(ran).items() if found == "failed"] == ["Unwatched job"]
    for finding in ("by the contents route", "drops metadata", "runtime was taken 0 to 1 minutes"):
        assert finding in ran.out
    assert [name for name, texts in ABILITIES.items() if texts[1] not in details(ran)[name]] == []


@pytest.mark.slow
def test_a_live_check_goes_on_past_a_step_that_fails(command, cloud):
    colab = cloud.colab
    colab.faults.set_proxy(TRANSPARENT)

    def damage_the_jobs_script(message):
        if "start_job" in str(message) and "doctor.py" in str(message):
            (cloud.workspace("doctor-drive") / "doctor.py").write_text("raise SystemExit(3)")

    colab.on_message = damage_the_jobs_script
    ran = command(cloud, "doctor --live --json")
    after_start = dict(list(outcomes(ran).items())[-23:])
    assert {n: o for n, o in after_start.items() if o != "ok"} == dict.fromkeys(
        ["Job", "Restore"], "failed"
    )
    assert (ran.code, colab.vms) == (1, [])


def test_a_live_check_that_fails_says_where(command, account):
    account.colab.faults.refusal = Refusal.NO_QUOTA
    ran = command(account, "doctor --live --json")
    found = outcomes(ran)
    assert (ran.code, found["Start"], found["Cell"], found["Release"]) == (
        1,
        "failed",
        "skipped",
        "ok",
    )


def test_a_report_has_the_logs_of_both_sides_and_nothing_private(command, cloud):
    started = command(cloud, "start --cpu -v")
    assert "Asking runtime 'default' for check_ready" in started.err
    report = command(cloud, "doctor --report").out
    assert "was granted and is active" in report
    assert "The supervisor has started" in report
    private = [*cloud.colab.secrets, cloud.colab.vm.endpoint, str(cloud.home), "http://"]
    assert [text for text in private if text in report] == []


def test_the_version_is_the_installed_one(command, local):
    ran = command(local, "--version")
    assert (ran.code, ran.out) == (0, f"{metadata.version('colab-persist-ext')}\n")
