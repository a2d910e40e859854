from concurrent.futures import Future
from threading import Thread

import pytest

from tests.promises.held_cell import HeldCell
from tests.support.sites import Site


@pytest.fixture
def paper(control_plane, tmp_path):
    """A site whose runtimes exist only in Colab's listing."""
    with Site(tmp_path / "home", control_plane) as site:
        yield site


@pytest.fixture
def held(tmp_path_factory):
    """Makes cells that wait until the test lets them go."""
    return lambda before="", after="": HeldCell(tmp_path_factory.mktemp("cell"), before, after)


@pytest.fixture
def background():
    """Makes a call on another thread, and returns its future."""

    def start(function, *arguments, **options):
        def call():
            try:
                future.set_result(function(*arguments, **options))
            except Exception as error:
                future.set_exception(error)

        future = Future()
        Thread(target=call, daemon=True).start()
        return future

    return start
