"""What the manager may expect of every provider."""

import base64
import uuid
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import requests

from colab_persist_ext.errors import ConsentError
from colab_persist_ext.providers import provider_type
from colab_persist_ext.providers.base import ProviderOptions
from colab_persist_ext.providers.colab import ColabProvider
from colab_persist_ext.providers.hardware import Hardware
from colab_persist_ext.providers.local import LocalProvider
from tests.providers.kernel import Kernel
from tests.standin import ColabStandIn
from tests.support.waiting import until

HARDWARE = Hardware("T4", high_mem=True)
START_A_DAEMON = """
import subprocess
print(subprocess.check_output("sleep 600 >/dev/null 2>&1 & echo $!", shell=True, text=True,
                              start_new_session=True))
"""


@pytest.fixture(scope="module", params=["colab", "colab-api", "local"])
def connect(request, tmp_path_factory):
    """Makes providers over one account, as separate processes would."""
    home = tmp_path_factory.mktemp("home")
    with ExitStack() as stack:
        if request.param == "colab":
            colab = stack.enter_context(ColabStandIn())
            yield lambda: ColabProvider(home, colab.credentials, colab.url)
        elif request.param == "colab-api":
            colab = stack.enter_context(ColabStandIn())
            options = ProviderOptions(home, colab.credentials, colab.url, "a-project")
            yield lambda: provider_type("colab-api").create(options)
        else:
            yield lambda: LocalProvider(home)
            for machine in LocalProvider(home).machines():
                LocalProvider(home).release(machine.endpoint)


@pytest.fixture(scope="module")
def key():
    return str(uuid.uuid4())


@pytest.fixture(scope="module")
def machine(connect, key):
    return connect().allocate(key, HARDWARE, 60)


def endpoints(provider):
    return [machine.endpoint for machine in provider.machines()]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_checking_and_finding_create_nothing(connect):
    provider = connect()
    before = endpoints(provider)
    provider.check(HARDWARE)
    assert provider.find(str(uuid.uuid4()), HARDWARE) is None
    assert endpoints(provider) == before


def test_a_key_names_one_machine_for_every_client(connect, key, machine):
    before = endpoints(connect())
    assert connect().find(key, HARDWARE).endpoint == machine.endpoint
    assert connect().allocate(key, HARDWARE, 60).endpoint == machine.endpoint
    assert endpoints(connect()) == before


def test_the_listing_has_the_hardware_and_working_headers(connect, machine):
    (listed,) = (other for other in connect().machines() if other.endpoint == machine.endpoint)
    assert listed.hardware == machine.hardware == HARDWARE
    assert requests.get(f"{listed.url}/api/kernels", headers=listed.headers).ok


def test_the_server_wants_the_headers_and_the_repr_hides_them(machine):
    assert requests.get(f"{machine.url}/api/kernels").status_code in (401, 403, 404)
    assert not any(value.split()[-1] in repr(machine) for value in machine.headers.values())


def test_kernels_start_in_the_folder_that_files_travel_through(machine):
    data = bytes(range(256))
    model = {"type": "file", "format": "base64", "content": base64.b64encode(data).decode()}
    model |= {"name": "in", "path": "content/in", "chunk": 1}
    address = f"{machine.url}/api/contents/content/in"
    requests.put(address, json=model, headers=machine.headers).raise_for_status()
    Kernel(machine).run("with open('out', 'wb') as out: out.write(open('in', 'rb').read()[::-1])")
    address = f"{machine.url}/api/contents/content/out?content=1&format=base64&type=file"
    reply = requests.get(address, headers=machine.headers)
    assert base64.b64decode(reply.json()["content"]) == data[::-1]


def test_drive_needs_no_link_once_there_is_consent(connect, machine):
    if "drive-api" in connect().stores[:1]:  # It mounts nothing, and must say so.
        with pytest.raises(ConsentError):
            connect().authorize_drive(machine.endpoint)
    else:
        assert connect().authorize_drive(machine.endpoint) is None


def test_usage_and_sign_in_are_reported(connect, machine):
    provider = connect()
    usage, sign_in = provider.usage(), provider.sign_in()
    expected = (100, 1.5 * len(provider.machines())) if provider.bills else (None, 0)
    assert (usage.balance, usage.hourly_rate) == (
        expected if provider.reports_units else (None, None)
    )
    assert provider.is_paid() in (provider.bills, None)
    assert (sign_in.found, sign_in.verified) == (provider.bills, provider.bills)
    assert not provider.sign_in(verify=False).verified


@pytest.mark.parametrize("released_by", ["a client", "itself"])
def test_a_release_takes_one_machine_with_its_disk_and_processes(connect, machine, released_by):
    provider, key = connect(), str(uuid.uuid4())
    doomed = provider.allocate(key, Hardware("CPU"), 60)
    kernel = Kernel(doomed)
    content = Path(kernel.run("import os; print(os.getcwd())"))
    daemon = int(kernel.run(START_A_DAEMON))
    assert content.name == "content"
    assert not has_ended(daemon)

    if released_by == "a client":
        connect().release(doomed.endpoint)
    else:
        kernel.start("import requests")
        kernel.start("requests.post(f'http://{os.environ[\"TBE_RUNTIME_ADDR\"]}/unassign')")
    until(lambda: doomed.endpoint not in endpoints(provider))

    until(lambda: has_ended(daemon) and not content.exists())
    assert provider.find(key, Hardware("CPU")) is None
    assert machine.endpoint in endpoints(provider)
    provider.release(doomed.endpoint)  # Asking twice is no error.
