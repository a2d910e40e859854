"""The SDK's own client, made synchronous, and the real server that it talks to."""

import sys
from contextlib import contextmanager
from functools import partial

import psutil
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters

SERVER = [sys.executable, "-m", "colab_persist_ext", "mcp"]


class Agent:
    """`agent.safe_stop()` calls that tool, and returns its structured result."""

    def __init__(self, portal, client):
        self.portal = portal
        self.client = client
        self.progress = []

    def __getattr__(self, tool):
        def succeed(**arguments):
            result = self.call(tool, **arguments)
            assert not result.is_error, result.content[0].text
            return result.structured_content

        return succeed

    def begin(self, tool, **arguments):
        """A future of the call's whole result. Cancelling it cancels the call."""

        async def note(progress, total, message):
            self.progress.append(message)

        call = partial(self.client.call_tool, tool, arguments, progress_callback=note)
        return self.portal.start_task_soon(call)

    def call(self, tool, **arguments):
        return self.begin(tool, **arguments).result()

    def refusal(self, tool, **arguments):
        result = self.call(tool, **arguments)
        assert result.is_error, result
        return result.content[0].text

    def finish(self, tool, **arguments):
        """Call again for as long as the result says so, as the instructions ask."""
        while (result := getattr(self, tool)(**arguments))["in_progress"]:
            pass
        return result

    def tools(self):
        return {tool.name: tool for tool in self.portal.call(self.client.list_tools).tools}


@contextmanager
def connect(server, **options):
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Client(server, **options)) as client,
    ):
        yield Agent(portal, client)


def serve(site, folder, *arguments, mode="auto", options=None, **settings):
    """An agent with a server of its own, over stdio."""
    server = StdioServerParameters(
        command=SERVER[0],
        args=[*SERVER[1:], *map(str, arguments)],
        env=site.environment(**settings),
        cwd=folder,
    )
    return connect(server, mode=mode, **options or {})


def server_in(folder):
    (server,) = (
        child
        for child in psutil.Process().children()
        if child.status() != psutil.STATUS_ZOMBIE
        and child.cmdline()[: len(SERVER)] == SERVER
        and child.cwd() == str(folder)
    )
    return server
