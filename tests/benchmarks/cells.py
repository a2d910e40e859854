"""Remote cells on the local provider beside ipyparallel's %%px, from one notebook kernel.

Run it as `python -m tests.benchmarks.cells`.
"""

import statistics
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.notebook import open_notebook
from tests.support.sites import Site

SET_UP = """
import ipyparallel, numpy
cluster = ipyparallel.Cluster(n=1, log_level=40)
view = cluster.start_and_connect_sync()[0]
view.block = True
view.activate()
array = numpy.random.default_rng(0).random(100_000_000 // 8)

from colab_persist_ext import SessionManager
from colab_persist_ext.jupyter.messages import execute_request
parts = SessionManager()._parts
channel = parts.runtimes.connect(parts.ledger.running("default")).kernel("bare")
channel.connect()

def bare_cell():
    with channel.request(execute_request("pass")) as inbox:
        seen = set()
        while not seen >= {"idle", "execute_reply"}:
            message = inbox.get()
            seen.add(message.state or message.kind)
"""
PEAK = """
import tracemalloc
tracemalloc.start()
get_ipython().run_cell_magic("colab_run", {!r}, "pass")
print(tracemalloc.get_traced_memory()[1] / array.nbytes)
tracemalloc.stop()
"""


def compare(notebook, title, ours, theirs, runs):
    """The two take turns, so that both meet the same load."""
    times = {ours: [], theirs: []}
    for _ in range(runs + 1):
        for code, samples in times.items():
            notebook.check("array[0] += 1")  # An unchanged input would not be sent again.
            began = time.perf_counter()
            notebook.check(code)
            samples.append(time.perf_counter() - began)
    mine, peer = (statistics.median(samples[1:]) for samples in times.values())
    print(
        f"{title}: {mine * 1000:.1f} ms, ipyparallel {peer * 1000:.1f} ms, ratio {mine / peer:.2f}"
    )


def cpu_while_waiting(notebook, site, seconds=20):
    sides = {
        "notebook": [psutil.Process(notebook.kernel.provisioner.pid)],
        "runtime": site.processes(),
    }

    def spent():
        return {side: sum(sum(p.cpu_times()[:2]) for p in group) for side, group in sides.items()}

    for state, magic in (("Idle", ""), ("Waiting", "%%colab_run\n")):
        before = spent()
        notebook.check(f"{magic}__import__('time').sleep({seconds})")
        for side, after in spent().items():
            print(f"{state}, {side}: {(after - before[side]) / seconds:.2%} of a core")


def huge_line(notebook):
    process = psutil.Process(notebook.kernel.provisioner.pid)
    before = peak = process.memory_info().rss

    def watch(cell):
        nonlocal peak
        peak = max(peak, process.memory_info().rss)
        cell.messages.clear()
        cell.outputs.clear()

    notebook.check("%%colab_run\nprint('x' * 200_000_000)", on_output=watch)
    print(f"Printing 200 MB as one line: {(peak - before) / 2**20:.0f} MiB in the notebook")


def unchanged_source(notebook, folder):
    for number in range(5000):
        file = folder / f"package{number // 100}" / f"module{number}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"value = {number}")
    for title in ("First", "Unchanged"):
        began = time.perf_counter()
        notebook.check(f'%%colab_run --source "{folder}"\npass')
        print(f"{title} --source of 5,000 files: {time.perf_counter() - began:.2f} s")


def main():
    with (
        tempfile.TemporaryDirectory() as scratch,
        Site(Path(scratch, "home")) as site,
        open_notebook(site, scratch, {"IPYTHONDIR": scratch}, save_variables=False) as notebook,
    ):
        notebook.check("%%colab_run --cpu\npass")
        time.sleep(5)  # The last kernels are still starting.
        cpu_while_waiting(notebook, site)
        huge_line(notebook)
        notebook.check(SET_UP)
        try:
            compare(notebook, "Empty cell", "%%colab_run\npass", "%%px\npass", 200)
            compare(notebook, "The same with only Jupyter's part", "bare_cell()", "%%px\npass", 200)
            compare(notebook, "100 MB there", "%%colab_run -i array\npass", "view['a'] = array", 7)
            compare(notebook, "100 MB back", "%%colab_run -o array\npass", "back = view['a']", 7)
            for options in ("-i array", "-o array"):
                notebook.check("array[0] += 1")
                copies = float(notebook.check(PEAK.format(options)).outputs[-1].text)
                print(
                    f"Peak of new memory in the notebook, {options}: {copies:.2f} times the array"
                )
            unchanged_source(notebook, Path(scratch, "source"))
        finally:
            notebook.check("cluster.stop_cluster_sync()")


if __name__ == "__main__":
    main()
