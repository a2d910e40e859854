"""What a model that is larger than the host's spare memory costs to capture, save and restore."""

import tempfile

from tests.device.lora_session import measure

SIZE = 2304, 32  # A 7B Llama's layers, at a width that gives 4 GiB of weights.
RUNS = (
    "build capture write" + " train capture write" * 3 + " torch_save save digest",
    "imports restore digest",
    "imports restore_whole digest",
)


def main(folder):
    for steps in map(str.split, RUNS):
        for step, cost in zip(steps, measure(folder, *SIZE, *steps), strict=True):
            seconds, on_device = cost.pop("seconds"), cost.pop("device_seconds")
            sizes = (
                f"{k} {v / 2**20:,.1f} MiB" if type(v) is int else f"{k} {v}"
                for k, v in cost.items()
            )
            print(f"{step:14}{seconds:6.2f} s ({on_device:.2f} s the device's)", *sizes, sep=", ")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
