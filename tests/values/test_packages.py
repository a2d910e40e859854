"""Real pip in real environments, with wheels that are built here."""

import json
import os
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pip
import pytest

from colab_persist_ext.errors import NewerFormatError
from colab_persist_ext.vm.packages import pip as packages
from tests.values.notebooks import CHECKOUT

SAMPLE = Path(__file__).with_name("samples") / "packages-v1.json"

# An in-tree build backend, so that an editable install needs nothing from an index.
BACKEND = """
import os, shutil, zipfile
def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    wheel = shutil.copy("mine-1.0-py3-none-any.whl", wheel_directory)
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("mine.pth", os.getcwd())
    return os.path.basename(wheel)
"""


def build_wheel(folder, name, version):
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


class Runtime:
    """A fresh environment, whose image is pip alone."""

    def __init__(self, folder, index, file):
        venv.create(folder, symlinks=True)
        self.workspace, self._file = folder / "work space", file
        self._python = folder / "bin" / "python"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        (self.site / "pip").symlink_to(Path(pip.__file__).parent)
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(CHECKOUT)]),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(index),
        }

    def pip(self, *arguments):
        self._run("-m", "pip", "--quiet", *arguments)

    def call(self, function, *arguments, **options):
        """The result, and the number of processes that the call started."""
        script = (
            "import json, sys; from pathlib import Path, PosixPath\n"
            "from colab_persist_ext.vm.packages import pip as packages\n"
            "started = []\n"
            "sys.addaudithook(lambda event, _: event == 'subprocess.Popen' and started.append(1))\n"
            f"result = packages.{function}(*{arguments!r}, **{options!r})\n"
            "print(json.dumps([result, len(started)], default=vars))"
        )
        return json.loads(self._run("-c", script))

    def record(self, baseline=None):
        self.call("record", baseline or {}, self._file, self.workspace)

    def reinstall(self, **options):
        return self.call("reinstall", self._file, self.workspace, **options)

    def _run(self, *arguments):
        return subprocess.check_output([self._python, *arguments], env=self._environment)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state" / "packages.json"


@pytest.fixture
def runtimes(tmp_path, file):
    for name, version in (("alpha", "1.0"), ("Beta_Two", "2.0"), ("Beta_Two", "3.0")):
        build_wheel(tmp_path / "index", name, version)
    return [Runtime(tmp_path / name, tmp_path / "index", file) for name in ("old", "new")]


def recorded(file):
    return {k: v["requirement"] for k, v in json.loads(file.read_text())["packages"].items()}


def test_packages_move_to_the_next_runtime(runtimes, file):
    old, new = runtimes
    project = old.workspace / "project"
    build_wheel(project, "mine", "1.0")
    (project / "backend.py").write_text(BACKEND)
    (project / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    old.pip("install", "alpha", "beta.two==2.0", "-e", project)
    old.record()
    saved = file.read_bytes()

    assert new.reinstall(editable=False) == [{"installed": ["alpha", "beta-two"], "failed": {}}, 1]
    new.record()
    old.workspace.rename(new.workspace)
    assert new.reinstall(editable=True) == [{"installed": ["mine"], "failed": {}}, 1]
    assert new.reinstall() == [{"installed": [], "failed": {}}, 0]

    assert (new.site / "mine.pth").read_text() == str(new.workspace / "project")
    assert new.call("installed")[0]["beta-two"] == "beta-two==2.0"
    new.record()
    assert file.read_bytes() == saved


def test_a_failure_is_kept_and_an_uninstall_is_dropped(runtimes, file):
    runtime, _ = runtimes
    file.parent.mkdir()
    file.write_bytes(SAMPLE.read_bytes())

    report, _ = runtime.reinstall()
    assert report == {
        "installed": ["alpha"],
        "failed": {"gone": "No matching distribution found for gone==9"},
    }
    runtime.pip("uninstall", "--yes", "alpha")
    runtime.record()
    assert recorded(file) == {"gone": "gone==9"}


@pytest.fixture
def site_packages(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    monkeypatch.setattr(sys, "path", [str(folder), *sys.path])
    monkeypatch.setattr(site, "ENABLE_USER_SITE", False)
    return folder


def add_metadata(site_packages, name, origin=None):
    info = site_packages / f"{name}-99.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 99\n")
    if origin:
        (info / "direct_url.json").write_text(json.dumps(origin))


def test_only_a_difference_from_the_image_is_written(site_packages, file, tmp_path):
    baseline = packages.installed()
    assert baseline["pytest"] == f"pytest=={pytest.__version__}"
    packages.record(baseline, file, tmp_path)
    assert not file.exists()

    add_metadata(site_packages, "pytest")
    (site_packages / "half_installed-1.dist-info").mkdir()
    (site_packages / "Old_Style.egg-link").write_text(f"{tmp_path}/old/src\n../")
    packages.record(baseline, file, tmp_path)
    assert recorded(file) == {"old-style": "-e ${COLAB_WORKSPACE}/old", "pytest": "pytest==99"}

    written = file.stat()
    packages.record(baseline, file, tmp_path)
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)


GIT = {"vcs_info": {"vcs": "git", "commit_id": "abc"}}


@pytest.mark.parametrize(
    ("origin", "requirement"),
    [
        ({"url": "https://me:key@localhost/x.whl?sig=key"}, "https://localhost/x.whl"),
        ({"url": "ssh://git@localhost/x", **GIT}, "git+ssh://git@localhost/x@abc"),
        (
            {"url": "https://key@localhost/x", "subdirectory": "py", **GIT},
            "git+https://localhost/x@abc#subdirectory=py",
        ),
    ],
)
def test_a_direct_url_is_kept_without_credentials(site_packages, origin, requirement):
    add_metadata(site_packages, "x", origin)
    assert packages.installed()["x"] == f"x @ {requirement}"


def test_a_newer_list_is_refused_and_left_alone(tmp_path):
    file = tmp_path / "packages.json"
    file.write_text('{"version": 2}')
    with pytest.raises(NewerFormatError, match="format 2"):
        packages.reinstall(file, tmp_path)
    with pytest.raises(NewerFormatError, match="format 2"):
        packages.record({}, file, tmp_path)
    assert file.read_text() == '{"version": 2}'
