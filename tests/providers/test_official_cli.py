"""Google's own client is the oracle: it must accept the stand-in, and we must ask as it asks."""

import re
import uuid

import pytest

from colab_persist_ext.providers.colab import ColabProvider
from colab_persist_ext.providers.hardware import Hardware
from tests.providers.official_cli import signed_in_cli

pytestmark = pytest.mark.slow

_VARYING = {
    r"[0-9a-f]{8}(_[0-9a-f]{4}){3}_[0-9a-f]{12}\.{8}": "<hash>",
    r"(access|xsrf)-[0-9a-f]+": r"<\1 token>",
    r"-[0-9a-f]{12}\b": "-<vm>",
    r"boundary=[0-9a-f]+": "boundary=<random>",
    r"colab-cli|colab-persist-ext": "<client>",
}
_TRANSPORT_HEADERS = ("accept-encoding", "connection", "host", "user-agent", "x-goog-api-client")
# The CLI builds its requests for Drive by hand, without the two headers that all its others have.
_ABSENT_FOR_DRIVE = ("accept", "x-colab-client-agent")


def take_requests(colab):
    """Empty the log, and return its control-plane requests without what is bound to differ."""
    lines = []
    for request in colab.requests:
        if request.service == "control":
            ignored = _TRANSPORT_HEADERS + _ABSENT_FOR_DRIVE * ("propagation" in request.path)
            headers = {name: text for name, text in request.headers.items() if name not in ignored}
            parts = (sorted(part.items()) for part in (request.query, headers, request.form))
            line = f"{request.method} {request.path} {list(parts)}"
            for pattern, placeholder in _VARYING.items():
                line = re.sub(pattern, placeholder, line)
            lines.append(line)
    colab.requests.clear()
    assert lines
    return lines


def test_the_cli_completes_a_session_and_we_ask_as_it_does(colab, tmp_path):
    cli = signed_in_cli(colab, tmp_path)
    data = bytes(range(256))
    (tmp_path / "up.bin").write_bytes(data)

    assert "READY" in cli("new", "-s", "demo", "--gpu", "L4")
    vm = colab.vm
    cli("upload", "-s", "demo", "up.bin", "content/in.bin")
    code = "import pathlib; print(pathlib.Path('out.bin').write_bytes(open('in.bin', 'rb').read()))"
    assert cli("exec", "-s", "demo", stdin=code).strip() == "256"
    cli("download", "-s", "demo", "content/out.bin", "down.bin")
    assert (tmp_path / "down.bin").read_bytes() == data
    assert "Mounted at" in cli("drivemount", "-s", "demo", str(vm.content / "drive"))
    assert vm.mount.state == "mounted"
    assert "100.00 compute units\nUsage rate: 1.50/hr" in cli("usage")
    assert re.search(f"demo.*{vm.endpoint}.*L4", cli("sessions"))
    cli("stop", "-s", "demo")
    assert vm.fate == "released"
    theirs = take_requests(colab)

    provider = ColabProvider(tmp_path, colab.credentials, colab.url)
    machine = provider.allocate(str(uuid.uuid4()), Hardware("L4"), 30)
    provider.authorize_drive(machine.endpoint)
    provider.usage()
    provider.machines()
    provider.release(machine.endpoint)
    assert take_requests(colab) == theirs


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ("", "CPU"),
        ("--gpu A100 --high-mem", "A100"),
        ("--gpu L4 --high-mem", "L4"),
        ("--tpu v6e1 --high-mem", "v6e1"),
    ],
)
def test_we_ask_for_hardware_as_the_cli_does(control_plane, provider, tmp_path, options, name):
    signed_in_cli(control_plane, tmp_path)("new", *options.split())
    theirs = take_requests(control_plane)
    provider.allocate(str(uuid.uuid4()), Hardware.parse(name, "--high-mem" in options), 30)
    assert take_requests(control_plane) == theirs
