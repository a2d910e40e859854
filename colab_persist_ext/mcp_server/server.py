"""The MCP server: its list of tools, and whether each reads, changes or destroys anything."""

import inspect
import logging
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import anyio
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError, UnexpectedToolError
from mcp.shared.exceptions import MCPError, NoBackChannelError
from mcp.types import (
    CallToolResult,
    ElicitRequest,
    ElicitRequestURLParams,
    InputRequiredResult,
    Tool,
    ToolAnnotations,
)

from colab_persist_ext.about import version
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.mcp_server.job_tools import JobTools
from colab_persist_ext.mcp_server.operations import PATIENCE_SECONDS, Call, Operations
from colab_persist_ext.mcp_server.roots import Roots
from colab_persist_ext.mcp_server.runtime_tools import RuntimeTools
from colab_persist_ext.mcp_server.wording import INSTRUCTIONS, explain
from colab_persist_ext.mcp_server.workspace_tools import WorkspaceTools


def _effect(*, destructive: bool, idempotent: bool) -> ToolAnnotations:
    return ToolAnnotations(
        read_only_hint=False,
        destructive_hint=destructive,
        idempotent_hint=idempotent,
        open_world_hint=True,
    )


_READS = ToolAnnotations(read_only_hint=True, open_world_hint=True)
_READS_HERE = ToolAnnotations(read_only_hint=True, open_world_hint=False)
_ENSURES = _effect(destructive=False, idempotent=True)
_REPLACES = _effect(destructive=True, idempotent=True)
_RUNS_CODE = _effect(destructive=True, idempotent=False)


class Server(MCPServer[Any]):
    def __init__(self, manager: SessionManager, roots: Sequence[Path]) -> None:
        allowed = Roots(roots, manager.home_path)
        super().__init__(
            "colab-persist",
            version=version(),
            instructions=f"{INSTRUCTIONS}\n\nAllowed roots: {', '.join(map(str, allowed.folders))}",
            log_level=None,  # The host process, which may be a notebook, sets up logging.
        )
        self._elicited: set[str] = set()
        self._arguments: dict[str, list[str]] = {}
        shared = manager, Operations(), allowed
        runtime, workspace, jobs = RuntimeTools(*shared), WorkspaceTools(*shared), JobTools(*shared)
        self._offer(runtime.runtime_status, "Runtime status", _READS)
        self._offer(runtime.start_runtime, "Start a runtime", _ENSURES)
        self._offer(workspace.prepare_workspace, "Prepare a workspace", _ENSURES)
        self._offer(workspace.run_code, "Run a cell", _RUNS_CODE)
        self._offer(runtime.restart_kernel, "Restart a kernel", _RUNS_CODE)
        self._offer(jobs.run_script, "Run a script", _RUNS_CODE)
        self._offer(jobs.run_sweep, "Run a sweep", _RUNS_CODE)
        self._offer(workspace.list_variables, "List variables", _READS)
        self._offer(workspace.list_files, "List files", _READS)
        self._offer(workspace.upload_files, "Upload files", _REPLACES)
        self._offer(workspace.download_files, "Download files", _REPLACES)
        self._offer(runtime.list_projects, "List projects", _READS)
        self._offer(workspace.list_checkpoints, "List checkpoints", _READS)
        self._offer(workspace.restore_workspace, "Restore a checkpoint", _ENSURES)
        self._offer(runtime.save_workspaces, "Save workspaces", _ENSURES)
        self._offer(runtime.safe_stop, "Save and release", _REPLACES)
        self._offer(workspace.plan_dataset, "Plan a dataset", _READS_HERE)
        self._offer(runtime.colab_compute_status, "Check the sign-in", _READS)
        self._offer(runtime.colab_compute_usage, "Compute units", _READS)
        self._offer(runtime.colab_compute_sessions, "List the account's runtimes", _READS)
        self._offer(jobs.colab_compute_start, "Start an ephemeral job", _RUNS_CODE)
        self._offer(jobs.colab_compute_job, "Look at a job", _READS)
        self._offer(jobs.colab_compute_cancel, "Cancel a job", _REPLACES)
        jobs.reconcile()

    async def list_tools(self) -> list[Tool]:
        tools = await super().list_tools()
        for tool in tools:
            tool.input_schema = _compact(tool.input_schema, is_result=False)
            tool.output_schema = _compact(tool.output_schema or {}, is_result=True)
        return tools

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Call | None = None
    ) -> CallToolResult | InputRequiredResult:
        # The SDK drops an unknown argument, and a misspelt "gpu" would rent the default GPU.
        known = self._arguments.get(name)
        if known is not None and (unknown := arguments.keys() - known):
            raise ToolError(
                f"{name} has no argument {min(unknown)!r}. It takes {', '.join(known) or 'none'}."
            )
        try:
            began = anyio.current_time()
            result = await super().call_tool(name, arguments, context)
        except UnexpectedToolError as crash:
            if isinstance(crash.__cause__, ColabPersistError):
                raise ToolError(explain(crash.__cause__)) from None
            raise
        link = (getattr(result, "structured_content", None) or {}).get("consent_url")
        if link and context and link not in self._elicited and _takes_links(context):
            self._elicited.add(link)
            return await _elicit(context, link, began + PATIENCE_SECONDS) or result
        return result

    def _offer(self, tool: Callable[..., Any], title: str, effect: ToolAnnotations) -> None:
        self.add_tool(tool, title=title, description=inspect.getdoc(tool), annotations=effect)
        self._arguments[tool.__name__] = [
            name for name in inspect.signature(tool).parameters if name != "call"
        ]


def _compact(schema: dict[str, Any], is_result: bool) -> dict[str, Any]:
    """Shorten a schema, since a model reads every one in every conversation.

    Fields and types stay. The records inside a result become plain objects.
    """

    def shorten(part: dict[str, Any]) -> dict[str, Any]:
        if is_result and "$ref" in part:
            return {"type": "object"}
        dropped = ("title", *(("default", "description", "$defs") if is_result else ()))
        short = {key: value for key, value in part.items() if key not in dropped}
        if "properties" in short:
            short["properties"] = {
                name: shorten(field) for name, field in short["properties"].items()
            }
        if "items" in short:
            short["items"] = shorten(short["items"])
        if "anyOf" in short:
            short["anyOf"] = choices = list(map(shorten, short["anyOf"]))
            if is_result and all(choice.keys() == {"type"} for choice in choices):
                return {"type": [choice["type"] for choice in choices]}
        return short

    return shorten(schema)


def _takes_links(call: Call) -> bool:
    offered = call.client_capabilities
    return bool(offered and offered.elicitation and offered.elicitation.url is not None)


async def _elicit(call: Call, link: str, deadline: float) -> InputRequiredResult | None:
    """Have the client show the person the link. The work goes on by itself once they agree."""
    message = "Allow the new Colab runtime to use your Google Drive or account."
    try:
        with anyio.CancelScope(deadline=deadline):
            await call.elicit_url(message, link, uuid.uuid4().hex)
    except NoBackChannelError:  # In newer versions of MCP, the client asks and then calls again.
        request = ElicitRequest(params=ElicitRequestURLParams(message=message, url=link))
        return InputRequiredResult(input_requests={"consent": request})
    except MCPError as error:
        logging.getLogger(__name__).info("The client did not show the link: %s", error)
    return None


def serve_stdio(manager: SessionManager, roots: Sequence[Path]) -> None:
    """Serve until stdin closes. Work in progress stays in the ledger, for the next start."""
    Server(manager, roots).run("stdio")
