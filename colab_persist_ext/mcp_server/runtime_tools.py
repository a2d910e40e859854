"""Tools for the account, and for a runtime from its start to its release."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from colab_persist_ext.manager.results import Job, Session, Status
from colab_persist_ext.mcp_server.operations import Call
from colab_persist_ext.mcp_server.results import (
    Balance,
    Checkpoints,
    ListedMachine,
    ListedProjects,
    MachineList,
    Result,
    RuntimeReport,
    RuntimeState,
    SignInState,
    Stopped,
    fields_of,
)
from colab_persist_ext.mcp_server.toolbox import Project, RuntimeName, Toolbox
from colab_persist_ext.presentation.remedies import for_agents
from colab_persist_ext.providers.hardware import Hardware

Gpu = Annotated[
    str | None,
    Field(description="T4, L4, G4, A100, H100, v5e1, v6e1 or cpu, or a list such as A100,L4."),
]


class RuntimeTools(Toolbox):
    async def runtime_status(
        self, call: Call, runtime: RuntimeName = "default", project: Project = "default"
    ) -> RuntimeReport:
        """Whether a runtime is up, with its jobs and the last checkpoint. Never rents one."""
        seen = await self.operations.run(
            call, ("status", project), lambda op: self.manager.status(project=project)
        )
        report = RuntimeReport(provider=self.manager.provider, **seen.state())
        return _fill_in(report, seen.value, runtime) if seen.value else report

    async def start_runtime(
        self,
        call: Call,
        gpu: Gpu = None,
        runtime: RuntimeName = "default",
        high_mem: bool = False,
        wait_for_stock_seconds: float = 0,
    ) -> RuntimeState:
        """Rent a runtime (an L4 by default) or reuse the running one. It bills until safe_stop.

        If Drive needs consent, this returns drive_mounted false and a consent_url for the person.
        """
        wanted = None
        if gpu is not None or high_mem:
            wanted = Hardware.parse(self.manager.accelerator if gpu is None else gpu, high_mem)
        seen = await self.operations.run(
            call,
            ("start", runtime, wanted),
            lambda op: self.manager.start(
                wanted, runtime=runtime, wait=wait_for_stock_seconds, listener=op.listen
            ),
        )
        granted = seen.value or self.manager.granted(runtime=runtime)
        return RuntimeState(
            active=True if granted else None,  # A request that is on its way may already bill.
            accelerator=granted.accelerator if granted else None,
            drive_mounted=seen.done,
            **seen.state(),
        )

    async def restart_kernel(
        self,
        call: Call,
        project: Project = "default",
        runtime: RuntimeName = "default",
        fresh: Annotated[bool, Field(description="Give up the project's variables.")] = False,
    ) -> Result:
        """Give a project a new kernel with its variables, as after pip replaced a loaded module."""
        seen = await self.operations.run(
            call,
            ("restart", runtime, project, fresh),
            lambda op: self.manager.restart(
                project=project, runtime=runtime, fresh=fresh, listener=op.listen
            ),
            once=True,
        )
        return Result(**seen.state())

    async def save_workspaces(self, call: Call, runtime: RuntimeName = "default") -> Checkpoints:
        """Make a durable checkpoint of every workspace. The runtime stays up.

        The flush unmounts Drive until the next work. Refused while a job or a cell runs.
        """
        seen = await self.call_manager(call, self.manager.save, runtime=runtime)
        return Checkpoints(checkpoints=list(seen.value or ()), **seen.state())

    async def safe_stop(self, call: Call, runtime: RuntimeName = "default") -> Stopped:
        """Save every workspace durably, release the runtime, and verify that it is gone.

        A failed save leaves the runtime up. Refused while a job or a cell runs.
        """
        seen = await self.call_manager(call, self.manager.stop, runtime=runtime)
        stopped = Stopped(**fields_of(seen.value), **seen.state())
        if seen.value and seen.value.has_failed:
            stopped.next_step = "It may still bill. Call safe_stop again, and tell the person."
        return stopped

    async def colab_compute_status(self, call: Call) -> SignInState:
        """Whether credentials exist, and whether Google accepts them now. Never rents anything."""
        seen = await self.operations.run(call, "sign-in", lambda op: self.manager.sign_in())
        state = SignInState(provider=self.manager.provider, **seen.state())
        if found := seen.value:
            state.credentials_found, state.verified = found.found, found.verified
            state.source, state.detail = found.source, for_agents(found.detail)
        return state

    async def colab_compute_usage(self, call: Call, days: float = 7) -> Balance:
        """The account's units, their rate an hour, and estimates of what the last days cost."""

        def look(operation: object) -> dict[str, Any]:
            spent = self.manager.spending(days * 86400)
            ours = {
                "spending": spent.rows,
                "month_units": spent.month_units,
                "budget_units": spent.budget_units,
            }
            return fields_of(self.manager.usage()) | ours

        seen = await self.operations.run(call, ("usage", days), look)
        return Balance(**seen.value or {}, **seen.state())

    async def list_projects(self, call: Call) -> ListedProjects:
        """Each project's last use, hardware, checkpoints and bytes in the store."""
        seen = await self.call_manager(call, self.manager.projects)
        return ListedProjects(**fields_of(seen.value), **seen.state())

    async def colab_compute_sessions(self, call: Call) -> MachineList:
        """All the account's runtimes, ours or not. Never rents anything."""
        seen = await self.call_manager(call, self.manager.sessions)
        return MachineList(sessions=machines(seen.value), **seen.state())


def machines(sessions: Sequence[Session] | None) -> list[ListedMachine] | None:
    if sessions is None:
        return None
    return [
        ListedMachine(
            endpoint=session.endpoint,
            managed=session.name is not None,
            runtime=session.name,
            **fields_of(session.hardware),
        )
        for session in sessions
    ]


def _fill_in(report: RuntimeReport, status: Status, name: str) -> RuntimeReport:
    ours = next((runtime for runtime in status.runtimes if runtime.name == name), None)
    facts = {
        "active": ours is not None,
        "drive_mounted": ours is not None and ours.drive_mounted,
        "jobs": [_summary(job) for job in status.jobs],
        "last_checkpoint": status.last_checkpoint,
        "other_runtimes": [runtime.name for runtime in status.runtimes if runtime is not ours],
        "warnings": list(map(for_agents, status.warnings + (ours.warnings if ours else ()))),
    }
    if ours:
        facts |= {
            "accelerator": ours.hardware.accelerator,
            "state": ours.state,
            "uptime_seconds": ours.uptime,
            "units_spent": ours.units_spent,
            "release_in_seconds": ours.release_in,
            "work": ours.work,
        }
    return RuntimeReport.model_validate(dict(report) | facts)


def _summary(job: Job) -> dict[str, object]:
    return {"job_id": job.id, **fields_of(job)}
