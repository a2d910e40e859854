"""The contract of all stores, on a real MinIO."""

import pytest

from tests.checkpoints.test_store_contract import *  # noqa: F403

del test_free_space_is_what_the_medium_has  # noqa: F821


@pytest.fixture
def store(bucket):
    return bucket.store
