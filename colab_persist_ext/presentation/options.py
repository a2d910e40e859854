"""The options that magics and commands share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from difflib import get_close_matches

from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.providers.hardware import CPU, GPUS, TPUS, Hardware


def add_hardware(parser: ArgumentParser) -> None:
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--gpu", metavar="|".join(GPUS))
    kind.add_argument("--tpu", metavar="|".join(TPUS))
    kind.add_argument("--cpu", action="store_true", help="no accelerator")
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
