"""The store that needs no consent, from the manager down to Drive's REST API."""

import json

import pytest

from colab_persist_ext import InvalidRequestError, StoreError
from colab_persist_ext.events import Notice
from colab_persist_ext.providers.colab.credentials import DRIVE_FILE_SCOPE
from tests.drive_standin.fixtures import drive_api  # noqa: F401
from tests.standin import Consent
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def manager(cloud, drive_api):  # noqa: F811
    def is_narrowed(token):
        return list(cloud.colab.access_tokens.subject(token) or ()) == [DRIVE_FILE_SCOPE]

    drive_api.accepts_token = is_narrowed
    cloud.colab.faults.consent = Consent.WITHHELD
    return cloud.manager(store="drive-api", drive_url=drive_api.url, quota_project="mine")


def test_the_whole_cycle_needs_no_click_and_reading_needs_no_runtime(
    manager, cloud, tmp_path, events
):
    manager.run_cell("open('result', 'w').write('42'); n = 1")
    job = manager.detach_cell("n += 1", listener=events)
    assert "saves pause within the hour" in events.told
    assert manager.job(job.id, follow=True).checkpoint.durability == "drive_upload_verified"
    on_disk = b"".join(file.read_bytes() for file in cloud.content().rglob("*") if file.is_file())
    assert not any(token.encode() in on_disk for token in cloud.colab.refresh_tokens.issued)
    (last,) = manager.stop().checkpoints

    history = manager.checkpoints(verify=True)
    assert (history.checkpoints[0], history.last_known) == (last, False)
    manager.restore(to=tmp_path / "copy")
    assert (tmp_path / "copy" / "result").read_text() == "42"
    with pytest.raises(InvalidRequestError, match="checkpoints in the drive-api store"):
        cloud.manager().run_cell("1")
    assert cloud.colab.allocations == 1
    assert manager.run_cell("", outputs=["n"]).variables == {"n": 2}


def test_access_is_checked_before_allocating(manager, cloud, drive_api):  # noqa: F811
    drive_api.accepts_token = lambda token: False
    with pytest.raises(StoreError):
        manager.start()
    assert cloud.colab.allocations == 0


def test_a_lapsed_token_pauses_saves_and_holds_off_the_release(manager, cloud):
    manager.checkpoint_seconds = 0.3
    manager.run_cell("")
    home = cloud.content() / "colab-persist"
    access = json.loads((home / "drive-access.json").read_text())
    manager.idle_seconds = 3
    manager.detach_cell("import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)")
    manager.close()
    (home / "lapsed").write_text(json.dumps(access | {"expires_at": 1}))
    (home / "lapsed").replace(home / "drive-access.json")
    (cloud.workspace() / "go").write_text("unsaved")

    until(lambda: "so it stays up" in (home / "status.json").read_text())
    assert "saves are paused" in (home / "status.json").read_text()
    vm = cloud.colab.vm
    manager.status()  # Renews the token.
    until(lambda: vm.fate == "self-released")
    manager.restore(to=cloud.home / "copy")
    assert (cloud.home / "copy" / "go").read_text() == "unsaved"


@pytest.mark.parametrize("stop", [False, True])
def test_a_job_that_ends_while_its_token_has_lapsed_is_saved_at_waking(manager, cloud, stop):
    (script := cloud.home.parent / "job.py").write_text(
        "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)"
    )
    job = manager.run_script(script, follow=False, stop=stop)
    home = cloud.content() / "colab-persist"
    access = json.loads((home / "drive-access.json").read_text())
    (home / "lapsed").write_text(json.dumps(access | {"expires_at": 1}))
    (home / "lapsed").replace(home / "drive-access.json")
    (cloud.workspace() / "go").write_text("late")
    until(lambda: "The checkpoint after job" in (home / "status.json").read_text())

    job = manager.job(job.id, follow=True)
    assert (job.status, job.troubles, job.detail) == ("completed", (), "")
    assert job.checkpoint.durability == "drive_upload_verified"
    assert job.runtime_cleanup == ("verified" if stop else "pending")
    manager.get("go", cloud.home.parent / "go", at=job.checkpoint.snapshot)
    assert (cloud.home.parent / "go").read_text() == "late"


def test_the_public_api_rents_saves_and_resumes_and_says_what_it_lacks(manager, cloud, events):
    manager.provider, manager.budget_units = "colab-api", 10
    with pytest.raises(InvalidRequestError, match="budget_units cannot hold"):
        manager.run_cell("n = 1")
    assert cloud.colab.allocations == 0

    manager.budget_units = None
    done = manager.run_cell("n = 1", hardware="L4", stop=True, listener=events)
    assert events.of(Notice)[0].kind == "provider_caveats"
    assert (done.stop.runtime_cleanup, cloud.machines()) == ("verified", [])
    assert manager.run_cell("", outputs=["n"]).variables == {"n": 1}
    assert not [request for request in cloud.colab.requests if request.path.startswith("/tun/m/")]
