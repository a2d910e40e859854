"""The hardware that can be asked for, and its names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from colab_persist_ext.errors import InvalidRequestError

CPU = "CPU"
GPUS = ("T4", "L4", "G4", "A100", "H100")
TPUS = ("v5e1", "v6e1")
ACCELERATORS = (CPU, *GPUS, *TPUS)
_ONE_MEMORY_SHAPE = ("L4", *TPUS)


@dataclass(frozen=True)
class Hardware:
    """An accelerator and a memory shape. A listing may hold names that we do not offer."""

    accelerator: str
    high_mem: bool = False

    @classmethod
    def parse(
        cls, name: str, high_mem: bool = False, choices: Sequence[str] = ACCELERATORS
    ) -> Self:
        """Check a name typed by a user, in any letter case."""
        for choice in choices:
            if choice.lower() == name.strip().lower():
                return cls(choice, high_mem and choice not in _ONE_MEMORY_SHAPE)
        raise InvalidRequestError(f"Unknown hardware {name!r}. Choose from {', '.join(choices)}.")

    def satisfies(self, request: "Hardware") -> bool:
        """More memory than was asked for is no mismatch: some models come with no less."""
        return self.accelerator == request.accelerator and self.high_mem >= request.high_mem

    @property
    def flags(self) -> str:
        """The options that ask for this hardware."""
        kind = "--tpu" if self.accelerator in TPUS else "--gpu"
        flag = "--cpu" if self.accelerator == CPU else f"{kind} {self.accelerator}"
        return f"{flag} --high-mem" if self.high_mem else flag

    def __str__(self) -> str:
        return f"{self.accelerator} (high RAM)" if self.high_mem else self.accelerator
