"""The hardware that can be asked for, and its names."""

from collections.abc import Sequence
from dataclasses import dataclass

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
    ) -> "Hardware":
        """Parse a name in any letter case. Several names, as in A100,L4, give a `HardwareList`."""
        if len(names := [part for part in name.split(",") if part.strip()]) > 1:
            listed = tuple(dict.fromkeys(Hardware.parse(part, high_mem, choices) for part in names))
            return HardwareList(listed[0].accelerator, listed[0].high_mem, listed)
        for choice in choices:
            if choice.lower() == name.strip().lower():
                return cls(choice, high_mem and choice not in _ONE_MEMORY_SHAPE)
        raise InvalidRequestError(f"Unknown hardware {name!r}. Choose from {', '.join(choices)}.")

    @property
    def candidates(self) -> tuple["Hardware", ...]:
        """The hardware that would satisfy this request, best first."""
        return (self,)

    def satisfies(self, request: "Hardware") -> bool:
        """Whether this meets `request`. Extra memory is fine, since some models always have it."""
        return any(
            self.accelerator == c.accelerator and self.high_mem >= c.high_mem
            for c in request.candidates
        )

    @property
    def flags(self) -> str:
        """The options that ask for this hardware."""
        kind = "--tpu" if self.accelerator in TPUS else "--gpu"
        flag = "--cpu" if self.accelerator == CPU else f"{kind} {self.name}"
        return f"{flag} --high-mem" if any(c.high_mem for c in self.candidates) else flag

    @property
    def name(self) -> str:
        return ",".join(each.accelerator for each in self.candidates)

    def __str__(self) -> str:
        return f"{self.accelerator} (high RAM)" if self.high_mem else self.accelerator


@dataclass(frozen=True)
class HardwareList(Hardware):
    """A request for the first of these that is in stock."""

    listed: tuple[Hardware, ...] = ()

    @property
    def candidates(self) -> tuple[Hardware, ...]:
        return self.listed

    def __str__(self) -> str:
        return " or ".join(map(str, self.listed))
