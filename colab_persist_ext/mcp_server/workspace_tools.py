"""Tools for a project: its workspace, its checkpoints, its kernel and its data."""

from pathlib import PurePosixPath
from typing import Annotated

from mcp.types import CallToolResult, TextContent
from pydantic import Field

from colab_persist_ext import datasets
from colab_persist_ext.datasets.planning import CACHE_GIB, RESERVE_GIB
from colab_persist_ext.errors import CellError, RemoteError
from colab_persist_ext.manager.arguments import Overwrite, names_folder, workspace_path
from colab_persist_ext.mcp_server.operations import PATIENCE_SECONDS, Call, Operation
from colab_persist_ext.mcp_server.results import (
    CheckpointList,
    CodeRun,
    DatasetPlan,
    FileList,
    PreparedWorkspace,
    Transfer,
    VariableList,
    fields_of,
)
from colab_persist_ext.mcp_server.toolbox import (
    LocalPath,
    Project,
    RuntimeName,
    Timeout,
    Toolbox,
    Wait,
)
from colab_persist_ext.mcp_server.wording import explain

RemotePath = Annotated[str, Field(description="Relative to the project's workspace.")]
Replace = Annotated[bool, Field(description="Replace files that exist and differ.")]
At = Annotated[str | None, Field(description="Read this checkpoint.")]
_LISTED_FILES = 200
_ERROR_CHARACTERS = 2000


class WorkspaceTools(Toolbox):
    async def prepare_workspace(
        self, call: Call, project: Project = "default", runtime: RuntimeName = "default"
    ) -> PreparedWorkspace:
        """Create a project's workspace on the running runtime, or restore its newest checkpoint."""
        seen = await self.call_manager(call, self.manager.prepare, project=project, runtime=runtime)
        return PreparedWorkspace(**{"project": project, **fields_of(seen.value)}, **seen.state())

    async def list_checkpoints(
        self, call: Call, project: Project = "default", runtime: RuntimeName = "default"
    ) -> CheckpointList:
        """A project's whole checkpoints, newest first. Never rents a runtime."""
        seen = await self.call_manager(
            call, self.manager.checkpoints, project=project, runtime=runtime
        )
        return CheckpointList(**fields_of(seen.value), **seen.state())

    async def restore_workspace(
        self,
        call: Call,
        project: Project = "default",
        snapshot: Annotated[str, Field(description="An id from list_checkpoints.")] = "latest",
        runtime: RuntimeName = "default",
    ) -> PreparedWorkspace:
        """Restore and verify a checkpoint on the running runtime. The workspace must be empty.

        Other tools restore the newest checkpoint by themselves, so for an older one call this
        first, straight after start_runtime.
        """
        seen = await self.operations.run(
            call,
            ("restore", runtime, project, snapshot),
            lambda op: self.manager.restore(
                snapshot, project=project, runtime=runtime, start=False, listener=op.listen
            ),
            once=True,
        )
        return PreparedWorkspace(**{"project": project, **fields_of(seen.value)}, **seen.state())

    async def run_code(
        self,
        call: Call,
        code: str,
        project: Project = "default",
        runtime: RuntimeName = "default",
        timeout_seconds: Timeout = None,
        wait_seconds: Wait = PATIENCE_SECONDS,
        cursor: Annotated[int, Field(ge=0, description="From next_step, when you call again.")] = 0,
    ) -> Annotated[CallToolResult, CodeRun]:
        """Run a cell on the running runtime, in the kernel that the person's notebook uses too.

        Variables persist, and !commands and %pip work. Returns the start and end of the output,
        and plots as images. To end a cell early, cancel the id that runtime_status lists as work.
        """

        def run(operation: Operation[str | None]) -> str | None:
            try:
                self.manager.run_cell(
                    code,
                    project=project,
                    runtime=runtime,
                    start=False,
                    timeout=timeout_seconds,
                    caller=self.roots.caller,
                    listener=operation.listen,
                )
            except RemoteError as error:
                operation.transcript.write("\n".join(error.traceback))
                return str(error)[:_ERROR_CHARACTERS]
            except CellError as error:  # What the cell printed until then is worth having.
                return explain(error)
            return None

        key = ("code", runtime, project, code)
        seen = await self.operations.run(call, key, run, once=True, patience=wait_seconds)
        transcript = seen.operation.transcript
        output, next_cursor = transcript.since(cursor)
        result = CodeRun(
            status="error" if seen.value else "ok" if seen.done else "running",
            output=output,
            next_cursor=next_cursor,
            error=seen.value,
            **seen.state(),
        )
        if result.in_progress and not result.consent_url:
            result.next_step = (
                f"Call again with the same code and cursor={next_cursor} to go on waiting."
            )
        return CallToolResult(
            content=[TextContent(type="text", text=result.model_dump_json()), *transcript.images()],
            structured_content=result.model_dump(mode="json"),
            is_error=result.status == "error",
        )

    async def list_files(
        self,
        call: Call,
        path: Annotated[str, Field(description="A folder or a glob in the workspace.")] = "",
        project: Project = "default",
        runtime: RuntimeName = "default",
        at: At = None,
    ) -> FileList:
        """Up to 200 files of the workspace, or with no runtime up, of its newest checkpoint."""
        seen = await self.call_manager(
            call, self.manager.files, path, project=project, runtime=runtime, at=at
        )
        listed = FileList(**fields_of(seen.value), **seen.state())
        listed.is_partial |= len(listed.files) > _LISTED_FILES
        del listed.files[_LISTED_FILES:]
        return listed

    async def list_variables(
        self, call: Call, project: Project = "default", runtime: RuntimeName = "default"
    ) -> VariableList:
        """The kernel's variables, with sizes in bytes. Runs no code, and works during a cell."""
        seen = await self.call_manager(
            call, self.manager.variables, project=project, runtime=runtime
        )
        return VariableList(variables=list(seen.value or ()), **seen.state())

    async def upload_files(
        self,
        call: Call,
        local_path: LocalPath,
        remote_path: RemotePath | None = None,
        project: Project = "default",
        overwrite: Replace = False,
        runtime: RuntimeName = "default",
    ) -> Transfer:
        """Copy a local file or folder into the workspace, by default under its own name."""
        local = self.roots.resolve_tree(local_path)
        seen = await self.call_manager(
            call,
            self.manager.put,
            local,
            remote_path,
            project=project,
            runtime=runtime,
            overwrite=_policy(overwrite),
        )
        return Transfer(**fields_of(seen.value), **seen.state())

    async def download_files(
        self,
        call: Call,
        remote_path: RemotePath,
        local_path: LocalPath | None = None,
        project: Project = "default",
        overwrite: Replace = False,
        runtime: RuntimeName = "default",
        at: At = None,
    ) -> Transfer:
        """Copy a file, folder or glob from where list_files looks, by default to the first root."""
        name = PurePosixPath(workspace_path(remote_path)).name
        if "*" in remote_path:
            name = "downloads"
        allowed = self.roots.resolve_tree(name if local_path is None else local_path)
        local = f"{allowed}/" if names_folder(local_path) else allowed
        seen = await self.call_manager(
            call,
            self.manager.get,
            remote_path,
            local,
            at=at,
            project=project,
            runtime=runtime,
            overwrite=_policy(overwrite),
        )
        return Transfer(**fields_of(seen.value), **seen.state())

    async def plan_dataset(
        self,
        call: Call,
        manifest_path: LocalPath,
        cache_gib: float = CACHE_GIB,
        reserve_gib: float = RESERVE_GIB,
    ) -> DatasetPlan:
        """Size up a sharded dataset against a cache. Reads only the manifest, and needs no sign-in.

        not_checked lists what a manifest cannot tell.
        """
        manifest = self.roots.resolve(manifest_path)
        seen = await self.operations.run(
            call,
            ("plan", manifest, cache_gib, reserve_gib),
            lambda op: datasets.plan(manifest, cache_gib, reserve_gib),
        )
        return DatasetPlan(**fields_of(seen.value), **seen.state())


def _policy(overwrite: bool) -> Overwrite:
    return "always" if overwrite else "never"
