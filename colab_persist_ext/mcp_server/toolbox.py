"""What all tools share: the manager, the allowed folders, and the types of common arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ParamSpec, TypeVar

from pydantic import Field

from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.mcp_server.operations import Call, Operations, OperationState
from colab_persist_ext.mcp_server.roots import Roots

P = ParamSpec("P")
T = TypeVar("T")

Project = str
RuntimeName = str
LocalPath = str
Wait = Annotated[float, Field(ge=0, description="At most 48.")]
Timeout = Annotated[float | None, Field(description="Interrupt the work after this long.")]
RequestId = Annotated[
    str | None, Field(description="Any unique text. A repeat gets the first job, not a second.")
]


@dataclass(frozen=True)
class Toolbox:
    manager: SessionManager
    operations: Operations
    roots: Roots

    async def call_manager(
        self, call: Call, method: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> OperationState[T]:
        """Run a method that is safe to repeat, or join an equal call that is still under way."""
        work: Callable[..., T] = method
        key = (method, args, *kwargs.items())
        return await self.operations.run(
            call, key, lambda operation: work(*args, **kwargs, listener=operation.listen)
        )
