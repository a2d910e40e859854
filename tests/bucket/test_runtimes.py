"""Real runtimes that save to a real bucket."""

import json
import os
import signal

import pytest

from colab_persist_ext.errors import StoreError
from tests.promises.evidence import leaks
from tests.support.sites import printed
from tests.support.waiting import until

LOOK_FOR_KEYS = """
import gc, os, sys
print(dict(os.environ), "obstore" in sys.modules)
print([found.values for found in gc.get_objects() if type(found).__name__ == "Secrets"])
"""


def supervisor(site):
    return json.loads((site.content() / "colab-persist" / "supervisor.json").read_text()).get("pid")


@pytest.mark.slow
def test_a_night_needs_no_consent_and_its_morning_no_runtime(
    bucket_cloud, bucket, events, tmp_path
):
    site, secret = bucket_cloud, bucket.keys.secret
    manager = site.manager(store=bucket.location)
    manager.run_cell("step = 7; open('model.txt', 'w').write('weights')", listener=events)
    assert "consent" not in repr(events).lower()

    first = supervisor(site)
    os.kill(first, signal.SIGKILL)
    until(lambda: supervisor(site) != first)
    with pytest.MonkeyPatch.context() as keyless:  # So only the supervisor's memory has them.
        keyless.delenv("AWS_SECRET_ACCESS_KEY")
        (saved,) = site.manager(store=bucket.location).save()
    assert saved.durability == "bucket_verified"
    seen = printed(manager, LOOK_FOR_KEYS)
    assert "} False" in seen
    assert secret[:16] not in seen
    assert "[secret]" not in seen
    assert leaks([secret], site.content(), site.home) == []

    site.reclaim()
    morning = site.manager(store=bucket.location)
    assert saved.snapshot in [found.snapshot for found in morning.checkpoints().checkpoints]
    morning.get("model.txt", tmp_path / "model.txt")
    assert (tmp_path / "model.txt").read_text() == "weights"
    assert [found.name for found in morning.projects().projects] == ["default"]
    assert site.machines() == []
    assert printed(morning, "print(step)") == "7\n"


@pytest.mark.slow
def test_a_runtime_that_cannot_install_the_client_runs_nothing(cloud, bucket, tmp_path):
    with pytest.raises(StoreError, match=r"could not install obstore.*No matching distribution"):
        cloud.manager(store=bucket.location).run_cell(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()
    assert cloud.machines() == []


@pytest.mark.slow
def test_a_script_reads_a_dataset_with_no_keys(local, bucket, command, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "part").write_text("samples")
    (tmp_path / "train.py").write_text(
        "import os\nfrom colab_persist_ext.datasets import ShardCache\n"
        "print([path.read_text() for _, path in ShardCache('data.json', reserve_bytes=0)])\n"
        "print([name for name in os.environ if name.startswith('AWS')])\n"
    )
    assert command(local, "dataset-manifest data").code == 0
    sent = command(local, "dataset-upload data.json data", store=bucket.location)
    assert 'dataset_root="bucket:data"' in sent.out
    assert local.machines() == []
    manager = local.manager(store=bucket.location)
    manager.start()
    manager.put(tmp_path / "data.json")
    assert manager.run_script(tmp_path / "train.py", follow=True).log_tail == "['samples']\n[]\n"
