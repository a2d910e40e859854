"""The options that magics and commands share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.manager.arguments import parse_duration
from colab_persist_ext.providers.hardware import CPU, GPUS, TPUS, Hardware


def add_hardware(parser: ArgumentParser) -> None:
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--gpu", metavar="|".join(GPUS))
    kind.add_argument("--tpu", metavar="|".join(TPUS))
    kind.add_argument("--cpu", action="store_true", help="no accelerator")
    parser.add_argument("--wait", metavar="10m", help="keep asking this long if it is out of stock")
    parser.add_argument(
        "--high-mem", action="store_true", help="more RAM, where Colab offers a choice"
    )


def hardware_of(options: Namespace, configured: str) -> Hardware | None:
    if options.gpu is not None:
        return Hardware.parse(options.gpu, options.high_mem, GPUS)
    if options.tpu is not None:
        return Hardware.parse(options.tpu, options.high_mem, TPUS)
    if options.cpu or options.high_mem:
        return Hardware.parse(CPU if options.cpu else configured, options.high_mem)
    return None


def add_parameters(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--param", metavar="K=V", action="append", default=[], help="set a notebook's parameter"
    )


def parameters_of(options: Namespace) -> dict[str, str]:
    if bare := [text for text in options.param if "=" not in text]:
        raise InvalidRequestError(
            f"--param {bare[0]} has no value. Write it as in --param lr=1e-4."
        )
    return {name.strip(): value for name, value in (text.split("=", 1) for text in options.param)}


def near_flag(word: str, flags: Iterable[str]) -> str | None:
    """What to say of an unknown option that looks like a slip."""
    flag = word.partition("=")[0]
    near = get_close_matches(flag.lower(), list(flags), 1, 0.8) if flag.startswith("-") else []
    return f"There is no {flag}. Did you mean {near[0]}?" if near else None


def wait_of(options: Namespace) -> float:
    return parse_duration(options.wait) if options.wait else 0


def add_grid(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--grid", metavar="K=V1,V2", action="append", default=[], help="a parameter's values"
    )
    parser.add_argument(
        "--parallel", metavar="N", type=int, default=1, help="trials at once on a runtime"
    )
    parser.add_argument(
        "--runtimes", metavar="N", type=int, default=1, help="runtimes to spread them over"
    )
    parser.add_argument(
        "--again", action="store_true", help="also run the trials that have finished"
    )
    parser.add_argument("--timeout", metavar="S", type=float, help="end a trial after this long")
    parser.add_argument("--keep", action="store_true", help="leave the runtime up afterwards")
    parser.add_argument("--detach", action="store_true", help="return once the sweep has begun")


def sweep_of(options: Namespace) -> dict[str, Any]:
    """The arguments of `SessionManager.sweep` that `add_grid` has read."""
    grid: dict[str, list[str]] = {}
    for text in options.grid:
        name, _, values = text.partition("=")
        grid.setdefault(name.strip(), []).extend(filter(None, map(str.strip, values.split(","))))
    same = {
        name: getattr(options, name)
        for name in ("parallel", "runtimes", "again", "timeout", "source", "runtime")
    }
    return same | {
        "grid": grid,
        "stop": not options.keep,
        "follow": not options.detach,
        "secrets": options.secret,
    }
