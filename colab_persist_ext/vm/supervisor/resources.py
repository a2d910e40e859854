"""How much of the machine is in use."""

import shutil
import subprocess
from pathlib import Path

import psutil

from colab_persist_ext.protocol.records import Resources

_GPU_QUERY = [
    "--query-gpu=utilization.gpu,memory.used,memory.total",
    "--format=csv,noheader,nounits",
]


def measure(disk: Path) -> Resources:
    memory, space = psutil.virtual_memory(), shutil.disk_usage(disk)
    machine = (memory.total - memory.available, memory.total, space.used, space.used + space.free)
    try:
        rows = subprocess.check_output(["nvidia-smi", *_GPU_QUERY], text=True, timeout=5)
        percent, used, total = (float(field) for field in rows.splitlines()[0].split(","))
    except (OSError, ValueError, IndexError, subprocess.SubprocessError):
        return Resources(*machine)
    return Resources(*machine, percent, int(used * 2**20), int(total * 2**20))
