"""A pytest plugin that keeps every core busy to the end of a run."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest

# For each suite, the seconds that a file's tests took. Only their order matters.
DURATIONS = Path(__file__).parents[1] / "durations.json"


def pytest_addoption(parser):
    parser.addoption(
        "--record-durations",
        action="store_true",
        help=f"write how long each file that runs takes to tests/{DURATIONS.name}",
    )


def pytest_configure(config):
    if config.option.record_durations and not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Recorder())


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests wait for a timeout or a timer."""
    workers = yield
    return workers if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ else workers + 1


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """The longest files go first. One that has no record yet may be long, and counts as that."""
    if hasattr(config, "workerinput"):
        recorded, seconds = json.loads(DURATIONS.read_text()), Counter()
        for suite, file in {(_suite(item), _file(item)) for item in items}:
            seconds[file] += recorded[suite].get(file, float("inf"))
        items.sort(key=lambda item: (-seconds[_file(item)], _file(item)))


class _Recorder:
    def __init__(self):
        self._seconds = Counter()

    def pytest_runtest_logreport(self, report):
        self._seconds[_suite(report), _file(report)] += report.duration

    def pytest_sessionfinish(self, session):
        recorded = {
            suite: {
                file: took for file, took in files.items() if session.path.joinpath(file).exists()
            }
            for suite, files in json.loads(DURATIONS.read_text()).items()
        }
        for (suite, file), seconds in self._seconds.items():
            recorded[suite][file] = round(seconds)
        DURATIONS.write_text(json.dumps(recorded, indent=1, sort_keys=True) + "\n")


def _suite(test):
    return "slow" if "slow" in test.keywords else "quick"


def _file(test):
    return test.nodeid.partition("::")[0]
