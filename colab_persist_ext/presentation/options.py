"""The options that magics and commands share."""

from argparse import ArgumentParser, Namespace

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
