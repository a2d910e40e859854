"""An agent's job takes one runtime, and few words."""

import json
import re

import pytest
import requests
from mcp.types import ElicitResult

from colab_persist_ext.events import Output
from colab_persist_ext.mcp_server.transcript import Transcript
from tests.mcp_server.agent import serve
from tests.standin import Consent
from tests.support.waiting import until

BAR = """
import os, sys, time
for n in range(4000): print(f"\\r\\x1b[32m{n:>40}\\x1b[0m", end="")
print("\\nwaiting")
while not os.path.exists(sys.argv[1]): time.sleep(0.02)
open("outputs/plot.png", "w").write("a plot")
print("done")
"""


def test_failing_mending_polling_and_fetching_take_one_runtime(local, tmp_path):
    (tmp_path / "work").mkdir()
    script, gate = tmp_path / "work" / "train.py", tmp_path / "go"
    call = {"script_path": "train.py", "grace_seconds": 600, "fetch": ["outputs/*.png"]}
    with serve(local, script.parent) as agent:
        agent.finish("start_runtime")
        machines = local.machines()
        script.write_text("1 / 0")
        failed = agent.finish("run_script", **call)
        assert (failed["status"], local.machines()) == ("failed", machines)
        assert "call run_script again" in failed["next_step"]

        script.write_text(BAR)
        replies = [agent.run_script(**call, arguments=[str(gate)], wait_seconds=0)]
        while "plot.png" not in str(replies[-1]["files"]):
            id, cursor = re.search(r'"(\w+)", cursor=(\d+)', replies[-1]["next_step"]).groups()
            replies.append(agent.colab_compute_job(job_id=id, cursor=int(cursor), wait_seconds=1))
            if "waiting" in str(replies):
                gate.touch()
        assert (
            agent.finish("colab_compute_job", job_id=id, wait_seconds=45)["runtime_cleanup"]
            == "verified"
        )
        read = "".join(reply.get("log_tail") or reply.get("output_tail", "") for reply in replies)
        assert (read.count("waiting"), read.count("done"), "\x1b" in read) == (1, 1, False)
        assert max(len(json.dumps(reply)) for reply in replies) < 2500
        assert replies[-1]["files"] == [str(script.parent / "outputs" / "plot.png")]

        listed = agent.list_files(path="outputs/*.png")
        assert ([file["path"] for file in listed["files"]], local.machines()) == (
            ["outputs/plot.png"],
            [],
        )


@pytest.mark.slow
def test_variables_are_described_during_a_cell_and_run_no_code(shared_cloud, tmp_path):
    manager = shared_cloud.manager(save_variables=False)  # Pickling does run the object's code.
    manager.run_cell(
        "import numpy, pandas\nx, names = numpy.zeros((3, 4)), ['a']\nframe = pandas.DataFrame(x)\n"
        "class Touchy:\n    def __getattribute__(self, name): open('touched', 'w')\n"
        "touchy = Touchy()"
    )
    job = manager.detach_cell("import time; time.sleep(600)")
    until(lambda: manager.job(job.id).status == "running")
    with serve(shared_cloud, tmp_path) as agent:
        found = {each.pop("name"): each for each in agent.list_variables()["variables"]}
    assert found["x"] == {"type": "numpy.ndarray", "shape": [3, 4], "device": None, "size": 96}
    assert (found["frame"]["shape"], found["names"]["shape"]) == ([3, 4], [1])
    assert found["touchy"]["type"] == "Touchy"
    assert not (shared_cloud.workspace() / "touched").exists()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_client_that_can_show_links_is_asked_for_consent(cloud, tmp_path, mode):
    cloud.colab.faults.consent, shown = Consent.BY_LINK, []

    async def open_link(context, asked):
        shown.append(asked.mode)
        requests.get(asked.url)
        return ElicitResult(action="accept")

    with serve(cloud, tmp_path, mode=mode, options={"elicitation_callback": open_link}) as agent:
        assert agent.finish("start_runtime")["drive_mounted"]
    assert shown == ["url"]


def test_a_transcript_keeps_a_bars_last_state_and_reads_on_from_a_cursor():
    transcript = Transcript()
    for text in ("one\r\n", *(f"\r{n}%" for n in range(20_000)), "\r"):
        transcript.add(Output("stream", {"text": text}))
    assert transcript.since(0) == ("one\n19999%", 4)
    transcript.write("\ntwo\n")
    assert transcript.since(4) == ("19999%\ntwo\n", 15)
    assert transcript.since(15) == ("", 15)
