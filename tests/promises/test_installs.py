"""Whatever pip does to a runtime, its kernel gets the right packages, and its work is saved."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from colab_persist_ext import KernelStartError
from tests.promises import evidence
from tests.support.sites import printed
from tests.support.waiting import until
from tests.support.wheels import build_wheel, index_in, write_editable_project

pytestmark = pytest.mark.slow

VERSION = "import colabdep; print(colabdep.__version__)"


def test_a_package_that_the_kernel_loads_at_its_start_comes_back(cloud, tmp_path, events):
    build_wheel(tmp_path, "colabdep", "2.0")
    cloud.colab.vm_environment = index_in(tmp_path)
    manager = cloud.manager()
    manager.run_cell("epoch = 3")
    write_editable_project(cloud.workspace() / "project")
    manager.run_cell("!pip install -q colabdep==2.0 -e project", listener=events)
    assert "An install replaced colabdep, but this kernel goes on" in events.told
    assert "mine" not in events.told
    assert printed(manager, f"import mine; thing = mine.Thing(); {VERSION}") == "1.0\n"

    manager.restart()
    assert printed(manager, f"print(epoch); {VERSION}") == "3\n2.0\n"
    manager.stop()
    events.clear()
    manager.run_cell(f"print(type(thing)); {VERSION}", listener=events)
    assert events.printed == "<class 'mine.Thing'>\n2.0\n"
    assert "Installed again: colabdep, mine." in events.told
    assert "An install replaced" not in events.told

    manager.restart(fresh=True, listener=events)
    assert "with no variables" in events.told
    assert printed(manager, "print('epoch' in dir(), __import__('os').path.isdir('project'))") == (
        "False True\n"
    )


def test_broken_packages_stop_new_kernels_but_not_a_save(cloud, tmp_path):
    for name in ("jupyter_client", "psutil", "zstandard", "cloudpickle"):
        build_wheel(tmp_path, name, "99", source="raise ImportError('broken')")
    cloud.colab.vm_environment = index_in(tmp_path)
    manager = cloud.manager()
    manager.run_cell("open('model', 'w').write('trained'); epoch = 3")
    manager.run_cell("!pip uninstall -qy colabdep")
    began = time.monotonic()
    with pytest.raises(KernelStartError, match=r"No module named 'colabdep'.*stopping still work"):
        manager.run_cell("pass", project="other")
    assert time.monotonic() - began < 55  # Not by Jupyter's own timeout.

    manager.run_cell(
        "!pip install -q --no-deps jupyter_client==99 psutil==99 zstandard==99 cloudpickle==99"
    )
    evidence.kill_supervisor(cloud.colab.vm)
    manager.save()  # Its flush makes the stop mount Drive again.
    manager.run_cell("epoch = 4")
    assert manager.stop().runtime_cleanup == "verified"
    assert evidence.on_drive(cloud.colab) == {"model": "trained"}
    assert "epoch" in evidence.saved_variables(cloud.colab)


def test_a_pip_that_cannot_start_delays_no_save(cloud):
    manager = cloud.manager()
    manager.run_cell("import os, sys; os.rename(sys.executable, sys.executable + '.gone')")
    evidence.kill_supervisor(cloud.colab.vm)  # Its successor runs pip for the libraries it lacks.
    assert manager.stop().runtime_cleanup == "verified"


@pytest.mark.parametrize("exit_code", [0, 1])
def test_uv_is_tried_first_and_pip_takes_what_it_refuses(cloud, tmp_path, exit_code):
    build_wheel(tmp_path, "extra", "1.0")
    cloud.colab.vm_environment = index_in(tmp_path)
    manager = cloud.manager()
    manager.run_cell("!pip install -q extra", stop=True)
    (uv := tmp_path / "uv").write_text(
        f'#!/bin/sh\necho "$8" > "$0.asked"\n[ {exit_code} = 0 ] && "$6" -m pip install -q "$8"'
    )
    uv.chmod(0o755)
    cloud.colab.vm_environment["PATH"] = f"{tmp_path}:{os.defpath}"
    manager.run_cell("import extra")
    assert (tmp_path / "uv.asked").read_text() == "extra==1.0\n"


@pytest.mark.parametrize("in_content", [False, True])
def test_a_resume_that_is_cut_short_among_the_packages_begins_again(cloud, tmp_path, in_content):
    build_wheel(tmp_path, "extra", "1.0")
    cloud.colab.vm_environment = index_in(tmp_path)
    manager = cloud.manager()
    code = "!pip install -q extra\nopen('model', 'w').write('trained'); epoch = 3"
    manager.run_cell(code, in_content=in_content, stop=True)
    (uv := tmp_path / "uv").write_text('#!/bin/sh\nmv "$0" "$0.used"\nsleep 600')
    uv.chmod(0o755)
    cloud.colab.vm_environment["PATH"] = f"{tmp_path}:{os.defpath}"
    manager.start()
    code = "import extra; assert (open('model').read(), epoch) == ('trained', 3)"
    with ThreadPoolExecutor(1) as pool:
        resumed = pool.submit(manager.run_cell, code, in_content=in_content)
        folder = cloud.content() if in_content else cloud.workspace()
        until(lambda: (folder / "model").exists() and not uv.exists())
        evidence.kill_supervisor(cloud.colab.vm)
        resumed.result()
    manager.stop()
    assert evidence.on_drive(cloud.colab) == {"model": "trained"}
