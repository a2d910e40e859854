"""Projects move between stores, with their sessions."""

import pytest

from colab_persist_ext.errors import InvalidRequestError, NoRuntimeError, StoreError
from tests.simulation.drive import DriveProvider, simulated_with_drive
from tests.support.bucket_proxy import FULL
from tests.support.sites import Site

WORK = "step = 7; (workspace / 'model').write_text('weights')"
IS_BACK = "assert (step, (workspace / 'model').read_text()) == (7, 'weights')"


def test_from_a_folder_to_a_bucket_and_back(world, proxy, command):
    location, site = proxy.bucket.location, Site(world.folder / "home")
    world.manager().run_cell(WORK, project="a", stop=True)

    def copy(line):
        return command(site, f"projects copy {line}", provider="simulated")

    assert "another store with --to" in copy("a").err
    proxy.meddle = lambda sent: FULL if "manifests" in sent.path else proxy.forward(sent)
    assert "The bucket is full" in copy(f"a --to {location}").err
    proxy.meddle = proxy.forward
    done = copy(f"a --to {location}/")
    assert "in the bucket, verified" in done.out
    assert f"COLAB_PERSIST_STORE={location}." in done.err
    assert "exists" in copy(f"a --to {location}").err
    world.manager(store=location).run_cell(IS_BACK, project="a", stop=True)
    assert copy(f"a b --from {location}").code == 0
    world.manager().run_cell(IS_BACK, project="b")


def test_from_the_drive_mount_to_a_bucket_and_back(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(DriveProvider, "stores", ("drive", "bucket"))
    with simulated_with_drive(tmp_path) as world:
        on_drive, in_bucket = world.manager(), world.manager(store=bucket.location)
        on_drive.run_cell(WORK, project="a", stop=True)
        with pytest.raises(NoRuntimeError, match="whose store is drive"):
            in_bucket.copy_project("a", "a", from_store="drive")
        on_drive.start()
        in_bucket.copy_project("a", "a", from_store="drive")
        back = in_bucket.copy_project("a", "b", to_store="drive")
        assert back.durability == "drive_flush_confirmed"
        on_drive.run_cell(IS_BACK, project="b", stop=True)
        in_bucket.run_cell(IS_BACK, project="a")


def test_a_store_that_cannot_be_is_refused(world):
    with pytest.raises(InvalidRequestError, match="no known kind"):
        world.manager().copy_project("a", "a", to_store="gs://bucket")
    with pytest.raises(StoreError, match="no keys"):
        world.manager().copy_project("a", "a", to_store="s3://bucket")
