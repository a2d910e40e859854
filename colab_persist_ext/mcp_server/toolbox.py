"""What all tools share: their surroundings, and the arguments that several of them take."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.mcp_server.operations import Operations
from colab_persist_ext.mcp_server.roots import Roots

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
