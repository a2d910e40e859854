"""The rules of the design that import-linter cannot state."""

import ast
import re
from pathlib import Path

import pytest

import colab_persist_ext
from colab_persist_ext import InvalidRequestError, SessionManager
from colab_persist_ext.advice import Advice, Remedy
from colab_persist_ext.manager.ledger.states import OPEN, Change, State
from colab_persist_ext.presentation import remedies
from colab_persist_ext.protocol import calls

ROOT = Path(colab_persist_ext.__file__).parent
TREES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")
}
FRONT_ENDS = ("cli/", "mcp_server/", "notebook/", "kernel/", "presentation/")
# These say that there is nothing to do or to wait for. They are answers, not failures.
CONTROL_FLOW = {
    *("FileNotFoundError", "NotADirectoryError", "NotFoundError", "MissingObjectError"),
    *("ProcessLookupError", "psutil.Error", "psutil.NoSuchProcess", "ImportError", "SyntaxError"),
    *("queue.Empty", "BlockingIOError", "Timeout", "EOFError", "NotImplementedError"),
    *("SealedError", "RuntimeBusyError", "wire.KernelLostError", "NoRuntimeError"),
    "FileExistsError",
}


def nodes(kind, inside=("",), outside=()):
    for path, tree in TREES.items():
        if path.startswith(inside) and not path.startswith(outside):
            yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kind))


def calls_of(name, **where):
    return [(p, n) for p, n in nodes(ast.Call, **where) if ast.unparse(n.func) == name]


def test_nothing_below_presentation_names_a_magic_a_command_or_a_tool():
    naming = re.compile(
        r"%colab_|colab-persist (run|job|st|log|rest|mount|doc)|safe_stop|start_runtime"
    )
    texts = nodes(ast.Constant, outside=FRONT_ENDS)
    found = [(p, n.value) for p, n in texts if " " in str(n.value) and naming.search(str(n.value))]
    assert found == []


def test_front_ends_touch_nothing_private_of_the_manager():
    uses = (ast.unparse(node) for _, node in nodes(ast.Attribute, inside=FRONT_ENDS))
    assert [use for use in uses if re.search(r"manager\._", use)] == []


def test_every_remedy_can_be_worded_by_every_front_end():
    named = {n.args[1].value for _, n in calls_of("remedy") if len(n.args) > 1}
    assert {"stop", "restore"} < named
    for call in named - {"SessionManager", "use"}:
        assert hasattr(SessionManager, call) or hasattr(colab_persist_ext.datasets, call)
        advice = Advice(Remedy("{}", call, {}))
        for word in (remedies.for_notebook, remedies.for_terminal, remedies.for_agents):
            assert word(advice)


@pytest.mark.parametrize(
    ("call", "arguments", "magic", "command", "tool"),
    [
        (
            "job",
            {"id": "a1", "follow": True},
            "%colab_job a1 --follow",
            "colab-persist job a1 --follow",
            'colab_compute_job(job_id="a1", wait_seconds=45)',
        ),
        (
            "cancel",
            {"id": "a1"},
            "%colab_job a1 --cancel",
            "colab-persist job a1 --cancel",
            'colab_compute_cancel(job_id="a1")',
        ),
        (
            "stop",
            {"discard": True},
            "%colab_stop --discard",
            "colab-persist stop --discard",
            "`colab-persist stop --discard` (by the person, in a terminal)",
        ),
    ],
)
def test_each_front_end_has_its_own_words(call, arguments, magic, command, tool):
    advice = Advice(Remedy("{}", call, arguments))
    words = remedies.for_notebook, remedies.for_terminal, remedies.for_agents
    assert [word(advice) for word in words] == [magic, command, tool]


def test_an_error_that_is_swallowed_is_logged():
    silent = [
        (p, ast.unparse(a)) for p, n in calls_of("suppress", outside="base/logs.py") for a in n.args
    ]
    assert [found for found in silent if found[1] not in CONTROL_FLOW] == []


def test_only_the_lifecycle_changes_an_allocation():
    changers = {p for p, n in nodes(ast.Attribute) if ast.unparse(n.value) == "Change"}
    assert {path.rpartition("/")[0] for path in changers} == {"manager/lifecycle"}


def test_every_lock_of_the_client_and_the_supervisor_has_a_rank():
    rooms = ("manager/", "jupyter/", "stores/", "protocol/", "vm/supervisor/")
    kinds = ("threading.Lock", "threading.RLock", "threading.Condition")
    assert [p for p, n in nodes(ast.Attribute, inside=rooms) if ast.unparse(n) in kinds] == []


def test_every_state_is_reached_and_every_open_one_can_be_left():
    steps = [step for change in Change for step in change.value.items() if step[0] != step[1]]
    assert {after for _, after in steps} == set(State)
    assert {before for before, _ in steps} >= set(OPEN)
    assert [step for step in steps if step == (State.ACTIVE, State.RELEASED)] == []


def test_every_call_is_answered_somewhere():
    routes = (n for _, n in nodes(ast.Call) if ast.unparse(n.func).startswith("router.add"))
    answered = {route.args[0].attr for route in routes}
    defined = {n.name for _, n in nodes(ast.ClassDef, inside="protocol/calls.py")}
    assert answered == {name for name in defined if not name.endswith("Request")}
    assert max(getattr(calls, name).since for name in answered) == calls.VERSION


def test_another_package_adds_a_provider_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "farm.py").write_text(
        "from colab_persist_ext.providers.local import LocalProvider\n"
        "class Farm(LocalProvider):\n"
        "    def sign_in(self, verify=True): return 'the farm'\n"
    )
    (info := tmp_path / "farm-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: farm\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[colab_persist_ext.providers]\nfarm = farm:Farm\nbroken = nowhere:Farm\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with SessionManager(provider="farm", home=tmp_path / "home") as manager:
        assert manager.sign_in() == "the farm"
        manager.provider = "broken"
        with pytest.raises(InvalidRequestError, match="'broken' does not load"):
            manager.status()
