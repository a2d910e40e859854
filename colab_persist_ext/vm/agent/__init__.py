"""What runs inside a project's kernel. The functions here are called through `vm.entry`."""

from typing import Any

from IPython.core.getipython import get_ipython

from colab_persist_ext.protocol.records import Attachment, Variables
from colab_persist_ext.vm.agent.cells import Agent
from colab_persist_ext.vm.agent.installs import kernel_predates_an_install

_agent: Agent | None = None


def attach(project: str, was_restarted: bool = False) -> Attachment:
    """Tie this kernel to a project. It takes no cell until it has that project's variables."""
    global _agent
    if _agent is None:
        if not was_restarted and kernel_predates_an_install():
            return Attachment(needs_restart=True)
        _agent = Agent(get_ipython(), project)
        _agent.install()
    _agent.register()
    return Attachment(needs_variables=_agent.awaits_variables)


def save_variables(**limits: Any) -> Variables:
    assert _agent is not None
    _agent.environment.return_to_drive()
    return _agent.namespace.save(**limits)


def load_variables(again: bool, **limits: Any) -> Variables | None:
    """`None` if they are here already, unless a rollback wants them `again`."""
    assert _agent is not None
    _agent.register()
    if not (again or _agent.awaits_variables):
        return None
    variables = _agent.namespace.load(**limits)
    _agent.awaits_variables = False
    _agent.register()
    return variables
