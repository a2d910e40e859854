"""The Drive mount: consent, its traps, and its failures."""

import pytest
import requests

from colab_persist_ext.errors import (
    CheckpointError,
    ConsentError,
    NoRuntimeError,
    RemoteError,
    StoreError,
)
from colab_persist_ext.events import ConsentNeeded, ignore
from colab_persist_ext.presentation.text import status_text
from tests.mcp_server.agent import serve
from tests.promises import evidence
from tests.standin import Consent
from tests.standin.drive import Bin
from tests.support.sites import printed
from tests.support.waiting import until

pytestmark = pytest.mark.slow


def test_a_mount_from_consent_to_the_last_known_list(cloud, events, tmp_path):
    def consent(event):
        events(event)
        if isinstance(event, ConsentNeeded):
            requests.get(event.url, timeout=60).raise_for_status()

    colab, manager = cloud.colab, cloud.manager()
    colab.faults.consent, colab.faults.mount_failures = Consent.BY_LINK, 1
    manager.run_cell("open('model', 'w').write('v1')", listener=consent)
    assert (colab.vm.mount.state, colab.faults.mount_failures) == ("mounted", 0)

    (first,) = manager.save(listener=consent)
    assert colab.vm.mount.state == "unmounted"
    assert evidence.on_drive(colab) == {"model": "v1"}

    # A stray write leaves a plain folder that Colab's own module would take for a mount.
    for name in ("MyDrive", "My Drive"):
        (colab.vm.content / "drive" / name).mkdir()
    (colab.vm.content / "drive" / "MyDrive" / "stray").write_text("not on Drive")
    assert not manager.status().runtimes[0].drive_mounted
    manager.run_cell("open('model', 'w').write('v2')", listener=consent)
    assert colab.vm.mount.state == "mounted"
    assert len(list(colab.vm.content.glob("drive-not-mounted-*/MyDrive/stray"))) == 1
    assert len(events.of(ConsentNeeded)) == 1

    for request in ("{'key': 'HF_TOKEN'}", "'a plain string'"):
        code = f"from google.colab import _message\n_message.blocking_request('x', {request}, None)"
        with pytest.raises(RemoteError, match="MessageError: This needs Colab's own web page"):
            manager.run_cell(code, ask=lambda prompt, is_password: "")

    manager.save()
    manager.restore(first.snapshot, to=tmp_path / "copy", listener=consent)
    assert (tmp_path / "copy" / "model").read_text() == "v1"
    assert not manager.checkpoints().last_known
    places = (events, cloud.home, colab.vm.disk, colab.drive.folder, colab.vm.log)
    assert evidence.leaks(colab.secrets, *places) == []
    assert evidence.leaks(["not on Drive"], colab.vm.disk)

    (last,) = manager.stop().checkpoints
    history = manager.checkpoints()
    assert (history.last_known, history.checkpoints[0]) == (True, last)
    assert first.snapshot in [found.snapshot for found in history.checkpoints]
    with pytest.raises(NoRuntimeError, match="Only a runtime can read the Drive mount"):
        manager.restore(to=tmp_path / "other")
    assert (colab.allocations, cloud.machines()) == (1, [])


def test_a_runtime_without_consent_is_released(cloud, events):
    cloud.colab.faults.consent = Consent.WITHHELD
    with pytest.raises(ConsentError, match="open the link"):
        cloud.manager(consent_seconds=0.5).run_cell("pass", listener=events)
    assert "Cleanup verified" in events.told
    assert [vm.fate for vm in cloud.colab.all_vms] == ["released"]


def test_a_full_drive_and_a_dead_mount_warn_during_the_cell(cloud, events, held, background):
    colab, manager = cloud.colab, cloud.manager(checkpoint_seconds=0.3)
    manager.start()
    colab.drive.full = True
    cell = held(before="open('model', 'w').write('trained')")
    running = background(manager.run_cell, cell.code, listener=events)
    until(lambda: "Timed checkpoints of 'default' are failing" in events.told)
    assert "Free some space" in events.told
    colab.drive.full = False
    until(lambda: evidence.report(colab.vm).checkpoints)

    colab.vm.mount.die()  # It takes that checkpoint along, and no file changes afterwards.
    until(lambda: "Drive is back" in events.told)
    assert "Checkpoints are not being saved" in events.told

    def uploaded():
        colab.vm.mount.upload()
        return evidence.on_drive(colab)

    assert until(uploaded) == {"model": "trained"}
    cell.finish()
    running.result(60)
    assert manager.stop().runtime_cleanup == "verified"
    assert (cell.runs, cloud.machines()) == (1, [])


def test_a_project_whose_first_checkpoint_was_torn_starts_over(cloud, events):
    colab, manager = cloud.colab, cloud.manager(checkpoint_seconds=0.3)
    manager.run_cell("open('model', 'w').write('lost')")
    until(lambda: evidence.report(colab.vm).checkpoints)
    colab.vm.mount.upload(only=lambda path: path.suffix != ".pack")
    cloud.reclaim()
    assert evidence.repository(colab).listing().passed_over

    manager.run_cell("open('model', 'w').write('again')", listener=events)
    assert "No checkpoint of this project reached Drive whole" in events.told
    manager.stop()
    assert evidence.on_drive(colab) == {"model": "again"}

    for pack in colab.drive.folder.rglob("*.pack"):  # Confirmed work is never given up unasked.
        pack.unlink()
    with pytest.raises(CheckpointError, match="may be in its bin"):
        manager.run_cell("pass")


def test_only_the_flush_of_the_mount_that_took_the_save_permits_release(cloud, background):
    colab, manager = cloud.colab, cloud.manager()
    manager.run_cell("open('model', 'w').write('trained')")
    colab.faults.flush_failing = True
    with pytest.raises(StoreError, match=r"did not flush.*stays up.*get\(\)") as failure:
        manager.stop()
    assert evidence.leaks(colab.secrets, failure.value) == []
    assert evidence.on_drive(colab) == {}

    colab.faults.flush_failing, colab.faults.flush_held = False, True
    colab.requests.clear()
    stopping = background(manager.stop)
    evidence.await_flush(colab)
    colab.vm.mount.die()
    parts = cloud.manager()._parts  # Another client mends the mount, as it would for a listing.
    parts.runtimes.connect(parts.ledger.running("default")).drive.open(ignore)
    colab.faults.flush_held = False
    assert stopping.result(120).runtime_cleanup == "verified"
    assert evidence.on_drive(colab) == {"model": "trained"}


def test_a_stalled_flush_warns_and_lets_files_be_fetched(cloud, background, tmp_path):
    colab, manager = cloud.colab, cloud.manager(checkpoint_seconds=0.1)
    manager.run_cell("open('model', 'w').write('v1')")
    colab.faults.flush_held = True
    stop = background(manager.stop)
    (warning,) = until(lambda: evidence.report(colab.vm).warnings)
    assert "Drive is slow to take the last save" in warning
    background(cloud.manager().get, "model", tmp_path / "rescued").result(60)
    assert (tmp_path / "rescued").read_text() == "v1"
    colab.faults.flush_held = False
    assert stop.result(120).runtime_cleanup == "verified"


def do_every_kind_of_work(cloud, manager, folder, listener):
    """A cell, a job, both transfers, and an agent's look. Returns the files that they leave."""
    manager.run_cell("step += 1", listener=listener)
    (folder / "data").write_text("sent")
    manager.put(folder / "data", listener=listener)
    (folder / "train.py").write_text("open('model', 'w').write(open('data').read() + ', trained')")
    assert manager.run_script(folder / "train.py", listener=listener).status == "completed"
    manager.get("model", folder / "fetched", listener=listener)
    assert (folder / "fetched").read_text() == "sent, trained"
    with serve(cloud, folder) as agent:
        assert "step" in [each["name"] for each in agent.finish("list_variables")["variables"]]
    return {"data": "sent", "model": "sent, trained"}


def stop_and_resume(cloud, manager, files, listener):
    assert manager.stop(listener=listener).runtime_cleanup == "verified"
    assert files.items() <= evidence.on_drive(cloud.colab).items()
    manager.start(listener=listener)
    assert printed(manager, "print(step)") == "42\n"


@pytest.mark.parametrize("token", ["same", "fresh"])
def test_all_work_runs_whichever_token_consent_counts_for(cloud, tmp_path, token):
    def consent(event):
        if isinstance(event, ConsentNeeded):
            links.append(event.url)
            requests.get(event.url, timeout=60).raise_for_status()

    faults, manager, links = cloud.colab.faults, cloud.manager(consent_seconds=30), []
    faults.consent, faults.consent_token = Consent.BY_LINK, token
    manager.run_cell("step = 41", listener=consent)
    manager.save(listener=consent)
    stop_and_resume(
        cloud, manager, do_every_kind_of_work(cloud, manager, tmp_path, consent), consent
    )
    assert len(links) == cloud.colab.allocations == 2


def test_work_goes_on_without_a_second_mount_and_keeps_the_runtime_up(cloud, events, tmp_path):
    colab, manager = cloud.colab, cloud.manager()
    colab.faults.second_mount_failing = True
    manager.run_cell("step = 41")
    (saved,) = manager.save()
    manager.run_cell("pass", listener=events)
    assert "Drive does not mount, so checkpoints are not being saved" in events.told
    files = do_every_kind_of_work(cloud, manager, tmp_path, events)
    assert "Saves every" not in status_text(manager.status())

    with pytest.raises(StoreError, match=r"did not mount.*stays up.*get\(\)"):
        manager.stop()
    assert colab.vm.fate is None
    assert evidence.repository(colab).find("latest").snapshot == saved.snapshot

    colab.faults.second_mount_failing = False
    manager.save()
    until(lambda: not manager.status().runtimes[0].warnings)
    stop_and_resume(cloud, manager, files, ignore)


def test_a_job_that_is_followed_outlives_its_mount(cloud, events, held, background, tmp_path):
    colab, manager = cloud.colab, cloud.manager(checkpoint_seconds=0.3)
    colab.faults.mount_drops = 1
    cell = held(before="step = 41; open('early', 'w').write('work')")
    job = background(manager.job, manager.detach_cell(cell.code).id, follow=True, listener=events)
    until(lambda: "Drive is back" in events.told)
    assert "Checkpoints are not being saved" in events.told
    cell.finish()
    assert job.result(60).checkpoint.durability == "drive_flush_confirmed"
    files = do_every_kind_of_work(cloud, manager, tmp_path, events)
    stop_and_resume(cloud, manager, files | {"early": "work"}, ignore)


def test_with_no_client_the_runtime_mounts_again_by_itself(cloud, held):
    colab, manager = cloud.colab, cloud.manager(checkpoint_seconds=0.3)
    cell = held(after="open('model', 'w').write('trained')")
    manager.detach_cell(cell.code, stop=True)
    cell.wait_until_held()
    vm = colab.vm
    manager.close()
    vm.mount.die()
    until(lambda: vm.mount.state == "mounted")
    cell.finish()
    until(lambda: vm.fate, timeout=120)
    assert (vm.fate, evidence.on_drive(colab)) == ("self-released", {"model": "trained"})


def test_a_runtime_empties_what_it_gives_up_so_that_its_last_save_fits(cloud):
    colab, manager = cloud.colab, cloud.manager()
    colab.drive.limit(17 << 20, Bin.LAST_VERSION)
    for _ in range(4):
        manager.run_cell("import os; weights = os.urandom(5 << 20)")
        manager.job(manager.detach_cell("pass").id, follow=True)  # Its end saves and flushes.
    assert manager.stop().runtime_cleanup == "verified"
    assert 0 < colab.drive.binned < 1 << 20
    assert evidence.repository(colab).verify().damaged == ()
