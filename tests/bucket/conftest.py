import pytest

from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.checkpoints.backends import bucket_store
from tests.simulation.world import SimulatedProvider
from tests.support.bucket_proxy import BucketProxy


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    for name in ("_PATIENT", "_BRIEF"):
        monkeypatch.setattr(bucket_store, name, Backoff(0.001, 0.001, tries=8))


@pytest.fixture
def proxy(bucket, monkeypatch):
    with BucketProxy(bucket) as proxy:
        proxy.bucket.export(monkeypatch)
        yield proxy


@pytest.fixture(autouse=True)
def simulated_runtimes_take_buckets(monkeypatch):
    monkeypatch.setattr(SimulatedProvider, "stores", ("folder", "bucket"))
