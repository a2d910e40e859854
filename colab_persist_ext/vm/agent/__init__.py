"""What runs inside a project's kernel. Its calls arrive through `vm.entry`."""

from IPython.core.getipython import get_ipython

from colab_persist_ext.protocol import calls, layout
from colab_persist_ext.protocol.records import Attachment
from colab_persist_ext.protocol.wire import Router
from colab_persist_ext.vm.agent.cells import Agent
from colab_persist_ext.vm.agent.installs import kernel_predates_an_install

_agent: Agent | None = None


def _attach(project: str, was_restarted: bool, secrets: dict[str, str]) -> Attachment:
    """Tie this kernel to a project. It takes no cell until it has that project's variables."""
    global _agent
    if _agent is None:
        if not was_restarted and kernel_predates_an_install(layout.current()):
            return Attachment(needs_restart=True)
        _agent = Agent(get_ipython(), project)
        _agent.install()
        router.add(calls.RunSetupCell, _agent.run_setup)
        router.add(calls.SaveNamespace, _agent.save_variables)
        router.add(calls.LoadNamespace, _agent.load_variables)
    _agent.register()
    _agent.take_secrets(secrets)
    return Attachment(needs_variables=_agent.awaits_variables, needs_setup=not _agent.has_run_setup)


router = Router()
router.add(calls.Attach, _attach)
