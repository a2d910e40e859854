"""A real MinIO for each worker, and a new bucket on it for each test.

A test that asks for `bucket` has its keys in the environment, so every manager, kernel and command
of the test finds them. Pass `store=bucket.location`. `bucket_cloud` is for the stand-in.
"""

import importlib.metadata
import os
import secrets
import shutil
import socket
import subprocess
import zipfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import pytest
import requests

from colab_persist_ext.checkpoints.backends.bucket_address import BucketKeys
from colab_persist_ext.checkpoints.backends.bucket_store import BucketStore
from tests.support.environments import unavailable
from tests.support.waiting import until
from tests.support.wheels import index_in


@dataclass
class Bucket:
    location: str
    keys: BucketKeys

    @property
    def store(self):
        return BucketStore(self.location, lambda: self.keys)

    @property
    def variables(self):
        return {
            "AWS_ACCESS_KEY_ID": self.keys.key_id,
            "AWS_SECRET_ACCESS_KEY": self.keys.secret,
            "AWS_ENDPOINT_URL": self.keys.endpoint,
            "AWS_REGION": self.keys.region,
        }

    def having(self, **changes):
        """The same bucket, with another `secret` or `endpoint`."""
        return Bucket(self.location, replace(self.keys, **changes))

    def export(self, monkeypatch):
        for name, value in self.variables.items():
            monkeypatch.setenv(name, value)


@dataclass
class Minio:
    data: os.PathLike
    keys: BucketKeys

    def new_bucket(self):
        """On a single drive, MinIO takes each folder for a bucket."""
        name = f"bucket-{secrets.token_hex(6)}"
        (self.data / name).mkdir()
        return Bucket(f"s3://{name}/some/prefix", self.keys)


@contextmanager
def running_minio(folder):
    program = shutil.which("minio") or unavailable("needs minio on PATH")
    (folder / "data").mkdir()
    # Bound but not listening, so that nobody else is given the port. MinIO can share it.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*reserved.getsockname())
        keys = BucketKeys(f"http://{address}", "us-east-1", "tester", secrets.token_hex(20))
        environment = {
            "HOME": str(folder),
            "MINIO_ROOT_USER": keys.key_id,
            "MINIO_ROOT_PASSWORD": keys.secret,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_SCANNER_SPEED": "slowest",
            "MINIO_CI_CD": "on",  # It then takes far less memory.
        }
        command = [program, "server", "--quiet", "--address", address, folder / "data"]
        with (folder / "log").open("wb") as log:
            server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

        def is_ready():
            assert server.poll() is None, (folder / "log").read_text()
            with suppress(requests.RequestException):
                return requests.get(f"{keys.endpoint}/minio/health/cluster", timeout=5).ok

        try:
            until(is_ready)
            yield Minio(folder / "data", keys)
        finally:
            server.kill()
            server.wait()
            shutil.rmtree(folder / "data", ignore_errors=True)


@pytest.fixture(scope="session")
def minio(sandbox, tmp_path_factory):
    with running_minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio, monkeypatch):
    made = minio.new_bucket()
    made.export(monkeypatch)
    return made


@pytest.fixture(scope="session")
def obstore_index(tmp_path_factory):
    """The variables with which pip finds our own obstore, packed as a wheel again."""
    folder, ours = tmp_path_factory.mktemp("index"), importlib.metadata.distribution("obstore")
    tag = ours.read_text("WHEEL").split("Tag: ")[1].split()[0]
    with zipfile.ZipFile(folder / f"obstore-{ours.version}-{tag}.whl", "w") as wheel:
        for file in ours.files:
            if file.suffix != ".pyc":
                wheel.write(file.locate(), str(file))
    return index_in(folder)


@pytest.fixture
def bucket_cloud(cloud, bucket, obstore_index):
    """`cloud`, on whose machines pip can install the S3 client."""
    cloud.colab.vm_environment |= obstore_index
    return cloud
