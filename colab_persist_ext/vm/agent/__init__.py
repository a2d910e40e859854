"""What runs inside a project's kernel. The functions here are called through `vm.entry`."""

from typing import Any

from colab_persist_ext.vm.agent.cells import Agent
from colab_persist_ext.vm.records import Variables

_agent: Agent | None = None


def attach(project: str) -> Variables | None:
    """Tie this kernel to a project, and bring back its variables. Later calls load nothing."""
    global _agent
    if _agent is not None:
        _agent.register()
        return None
    from IPython.core.getipython import get_ipython

    agent = Agent(get_ipython(), project)
    variables = agent.namespace.load() if agent.register() else None
    agent.install()
    _agent = agent
    return variables


def save_variables(**limits: Any) -> Variables:
    assert _agent is not None
    return _agent.namespace.save(**limits)


def load_variables() -> Variables | None:
    assert _agent is not None
    _agent.register()
    return _agent.namespace.load()
