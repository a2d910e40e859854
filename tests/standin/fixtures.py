import pytest

from tests.standin import ColabStandIn


@pytest.fixture
def colab(sandbox):
    """The stand-in for Colab, with real Jupyter servers for VMs."""
    with ColabStandIn() as stand_in:
        yield stand_in
        for vm in stand_in.all_vms:
            print(f"{vm}\n{vm.log}")  # pytest shows this if the test failed.


@pytest.fixture
def control_plane(sandbox):
    """The same, but its VMs are only entries in the listing."""
    with ColabStandIn(servers=False) as stand_in:
        yield stand_in
