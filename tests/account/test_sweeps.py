"""A sweep: each trial once, with its own folder, on as many runtimes as Colab grants."""

import re
from pathlib import Path

import pandas
import pytest

from colab_persist_ext import InvalidRequestError
from tests.session import saved
from tests.support.waiting import until
from tests.unchanged import published

pytestmark = pytest.mark.slow

TRAIN = """
import argparse, json, os, pathlib, time
parser = argparse.ArgumentParser()
for name in ("--lr", "--rank", "--desk", "--meet", "--hold"): parser.add_argument(name)
given = parser.parse_args()
desk = pathlib.Path(given.desk)
def note(word): open(desk / "order", "a").write(f"{word} {given.lr}/{given.rank}\\n")
note("begin"); print("training", given.lr)
while (desk / "order").read_text().count("begin") < int(given.meet or 0): time.sleep(0.02)
while given.hold == given.lr and not (desk / "go").exists(): time.sleep(0.02)
note("end")
loss = 1 / float(given.lr) * int(given.rank or 1)
result = open(os.environ["COLAB_OUTPUT_DIR"] + "/result.json", "w")
json.dump({"loss": loss, "eval": {"lr": 1}, "name": "x"}, result)
result.close()
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    return tmp_path / "train.py"


def order(script):
    file = script.parent / "order"
    return file.read_text().splitlines() if file.exists() else []


def test_trials_run_one_at_a_time_and_a_failure_stops_no_other(command, local, script):
    line = f"sweep --grid lr=1e-1,0 --grid rank=4,8 train.py -- --desk {script.parent}"
    ran = command(local, line)
    assert (ran.code, local.machines()) == (1, [])
    assert [entry.split()[0] for entry in order(script)] == ["begin", "end"] * 4
    assert re.search(r"1e-1 +8 +completed +\d+ s +0.000 +80 +1", ran.out)
    assert re.search(r"0 +4 +failed .*ZeroDivisionError", ran.out)

    folder = re.search(r"are in (\S+)", ran.out)[1]
    command(local, "get", folder, "all")
    assert sorted(log.read_text().split("\n")[0] for log in Path("all").glob("*/run.log")) == [
        *["training 0"] * 2,
        *["training 1e-1"] * 2,
    ]
    again = command(local, line)
    assert (len(order(script)), "4 trials of this code had finished" in again.err) == (8, True)
    assert again.out.endswith(ran.out[ran.out.index("lr  ") :])


def test_the_queue_needs_no_client_and_a_reclaim_costs_only_unfinished_trials(local, script):
    manager = local.manager(checkpoint_seconds=0.5)
    call = script, {"lr": [1, 2, 4]}, ["--desk", str(script.parent), "--hold", "2"]
    first = manager.sweep(*call, follow=False)
    until(lambda: "begin 2/None" in order(script))
    until(
        lambda: saved.state(
            local, f"sweeps/{first.trials[0].folder.split('/')[2]}/{first.trials[0].id}.json"
        )
    )
    with pytest.raises(Exception, match="This sweep is running"):
        manager.sweep(*call)
    local.reclaim()

    (script.parent / "go").touch()
    manager.sweep(*call, follow=False)
    manager.close()
    until(lambda: not local.machines())
    frame = pandas.DataFrame(manager.sweep(*call).rows)
    assert frame[["lr", "status", "loss"]].to_numpy().tolist() == [
        [1, "completed", 1],
        [2, "completed", 0.5],
        [4, "completed", 0.25],
    ]
    assert [entry for entry in order(script) if "begin" in entry] == [
        f"begin {n}/None" for n in (1, 2, 2, 4)
    ]
    assert local.machines() == []


def test_it_spreads_over_the_runtimes_that_colab_grants(cloud, script, events):
    cloud.colab.faults.most_vms, manager = 2, cloud.manager()
    manager.run_cell("open('data', 'w').close()")
    script.write_text(f"open('data')\n{TRAIN}")
    arguments = ["--desk", str(script.parent), "--meet", "4"]
    done = manager.sweep(
        script, {"lr": [1, 2, 4, 5]}, arguments, runtimes=3, parallel=2, listener=events
    )
    assert "The sweep goes on with 2 runtimes" in events.told
    assert [row["loss"] for row in done.rows] == [1, 0.5, 0.25, 0.2]
    assert all(row["units"] > 0 for row in done.rows)
    assert ([job.runtime_cleanup for job in done.jobs], cloud.machines()) == (["verified"] * 2, [])

    cloud.colab.balance = 0
    with pytest.raises(InvalidRequestError, match="paid balance"):
        manager.sweep(script, {"lr": [7, 8]}, runtimes=2)


def test_a_notebooks_parameters_are_the_grid(local, tmp_path):
    write = (
        "open('/content/shared', 'w')\n"
        "json.dump({'twice': 2 * lr}, open(os.environ['COLAB_OUTPUT_DIR'] + '/result.json', 'w'))"
    )
    cells = [
        published.FORMS[0],
        "%matplotlib inline\nimport json, os\n!echo {name}",
        "1 / 0",
        write,
    ]
    done = local.manager().sweep(
        published.write(tmp_path / "nb.ipynb", cells, {2: ["raises-exception"]}),
        {"lr": ["1e-3", 2]},
        parallel=2,
    )
    assert [(row["twice"], row["project"]) for row in done.rows] == [(0.002, "nb"), (4, "nb")]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "1 to 256 combinations, not 0"),
        (" ".join(f"--grid p{n}=1,2" for n in range(40)), "not 1,099,511,627,776"),
        ("--grid lr", "Give lr a list"),
        ("--grid=--x=1", "cannot name a parameter"),
        ("--grid lr=1 --parallel 0", "1 to 64 trials at once"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_grid_is_refused_before_renting(command, local, script, flags, cause):
    assert cause in command(local, f"sweep {flags} train.py").err
    assert local.machines() == []


def test_plain_jobs_each_get_a_log_of_their_own(local, script):
    manager = local.manager()
    jobs = [manager.run_script(script, ["--desk", str(script.parent), "--lr", lr]) for lr in "12"]
    outputs = local.workspace() / "outputs"
    assert [(outputs / "logs" / f"{job.id}.log").read_text() for job in jobs] == [
        "training 1\n",
        "training 2\n",
    ]
    assert (outputs / "run.log").read_text() == "training 1\ntraining 2\n"


def test_the_guides_optuna_study_runs(local, monkeypatch):
    guide = (Path(__file__).parents[2] / "docs" / "guides" / "sweeps.md").read_text()
    (code,) = re.findall(r"(?s)```python\n(import optuna.*?)```", guide)
    for name, value in local.environment().items():
        monkeypatch.setenv(name, value)
    local.manager().run_cell("def train(lr): return abs(lr - 0.01)", project="study", stop=True)
    namespace = {}
    exec(code, namespace)
    study = namespace["study"]
    assert study.best_value == min(abs(trial.params["lr"] - 0.01) for trial in study.trials)
    assert (len(study.trials), local.machines()) == (10, [])
