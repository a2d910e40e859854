"""What crosses the user's line, in round trips and in bytes."""

import random
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from colab_persist_ext import TransferError
from colab_persist_ext.events import Output
from colab_persist_ext.protocol import blobs
from colab_persist_ext.protocol.job_files import read_stored_job
from colab_persist_ext.protocol.records import Blob
from tests.promises import evidence
from tests.standin import ColabStandIn
from tests.standin.switches import TRANSPARENT
from tests.support.sites import Site, printed

MIB = 1 << 20
NOISE = random.Random(0).randbytes(12 * MIB)


@pytest.fixture(scope="module")
def place(sandbox, tmp_path_factory):
    with (
        ColabStandIn(line=True, proxy=TRANSPARENT) as colab,
        Site(tmp_path_factory.mktemp("home"), colab) as site,
    ):
        yield site


@pytest.fixture(scope="module")
def manager(place):
    manager = place.manager()
    manager.detach_cell("")  # It waits for all of the runtime's kernels.
    manager.job("last", follow=True)
    manager.run_cell("")
    return manager


@contextmanager
def traffic(place):
    colab, seen = place.colab, SimpleNamespace(sent=[])
    before, colab.on_message = dict(colab.line.carried), seen.sent.append
    yield seen
    colab.on_message = None
    # A cell that lasts for a second also reads the status, beside its own request.
    seen.sent = [m for m in seen.sent if "status.json" not in getattr(m, "path", "")]
    seen.up, seen.down = (colab.line.carried[way] - before[way] for way in ("up", "down"))


def test_small_values_travel_with_their_cell(manager, place):
    with traffic(place) as seen:
        done = manager.run_cell("y = [*x, 3]", inputs={"x": [1, 2]}, outputs=["y"])
    assert (done.variables, len(seen.sent)) == ({"y": [1, 2, 3]}, 1)


def test_a_large_input_goes_once_and_without_base64(manager, place):
    with traffic(place) as seen:
        manager.run_cell("", inputs={"noise": NOISE})
    assert len(NOISE) < seen.up < 1.02 * len(NOISE)
    with traffic(place) as seen:
        manager.run_cell("del noise", inputs={"noise": NOISE})
    assert len(seen.sent) == 1

    place.manager().run_cell("", inputs={"noise": NOISE[:MIB]})  # It takes the other's place.
    assert (
        printed(manager, "print(len(noise)); del noise", inputs={"noise": NOISE}) == f"{12 * MIB}\n"
    )


def test_what_compresses_is_compressed_both_ways(manager, place, tmp_path):
    text = "".join(f"{n},sample,{n % 7}\n" for n in range(400_000))
    (tmp_path / "table.csv").write_text(text)
    with traffic(place) as seen:
        assert manager.run_cell("", inputs={"t": text}, outputs=["t"]).variables == {"t": text}
        manager.put(tmp_path / "table.csv")
        manager.get("table.csv", tmp_path / "back.csv")
    assert (tmp_path / "back.csv").read_text() == text
    assert max(seen.up, seen.down) < 2 * len(text) / 3


def test_an_edited_file_costs_only_the_chunks_around_the_edit(manager, place, tmp_path):
    (tmp_path / "weights").write_bytes(NOISE)
    manager.put(tmp_path / "weights")
    (tmp_path / "weights").write_bytes(edited := b"a new head" + NOISE)
    with traffic(place) as seen:
        manager.put(tmp_path / "weights")
    assert ((place.workspace() / "weights").read_bytes() == edited, seen.up < 4 * MIB) == (
        True,
        True,
    )


@pytest.mark.parametrize("frames", ["refused", "emptied"])
def test_uploads_take_the_contents_route_if_buffers_do_not_arrive(
    manager, place, monkeypatch, frames
):
    monkeypatch.setattr(place.colab.faults, "binary_frames", frames)
    value = frames.encode() + NOISE[:MIB]
    assert place.manager().run_cell("", inputs={"v": value}, outputs=["v"]).variables == {
        "v": value
    }


def test_a_long_save_is_not_polled_and_the_next_cell_is_sent_once(manager, place):
    manager.save()
    manager.run_cell(
        "class Slow:\n def __reduce__(self): __import__('time').sleep(1.5); return int, ()"
    )
    manager.run_cell("slow = Slow()")
    began = time.monotonic()
    with traffic(place) as seen:
        manager.save()
    assert sum(isinstance(sent, str) for sent in seen.sent) <= 1 + (time.monotonic() - began) / 2
    with traffic(place) as seen:
        manager.run_cell("del slow")
    assert sum("del slow" in str(message) for message in seen.sent) == 1


def test_a_small_output_reaches_no_checkpoint(manager, place, monkeypatch):
    monkeypatch.setenv("MODEL_TOKEN", secret := "hf_0123456789")
    code = "import os; token, id = os.environ['MODEL_TOKEN'], os.environ['COLAB_RUN_ID']"
    done = manager.run_cell(code, secrets=["MODEL_TOKEN"], outputs=["token", "id"])
    assert done.variables["token"] == secret
    manager.save()
    stored = read_stored_job(evidence.repository(place.colab), done.variables["id"])
    assert stored.outcome.outputs["token"].inline is None


def test_one_huge_line_arrives_whole_in_bounded_pieces(manager, events):
    manager.run_cell("print('€' * 5_000_000)", listener=events)
    assert events.printed == "€" * 5_000_000 + "\n"
    assert max(len(event.content["text"]) for event in events.of(Output)) <= 2 * MIB


def test_a_blob_that_inflates_beyond_its_stated_size_is_refused_at_once():
    blob, payload = blobs.wrap("bomb", bytes(100 * MIB))
    pieces = blobs.unwrap(Blob("bomb", blob.size, blob.sha256, plain_size=10), [payload])
    with pytest.raises(TransferError, match="damaged"):
        next(pieces)
