"""A stand-in for Colab on loopback: control plane, sign-in, proxy, VMs and Drive.

with ColabStandIn() as colab:
    provider = ColabProvider(home, colab.credentials, colab.url)
    colab.faults.listing_down = True
"""

from tests.standin.colab import ColabStandIn
from tests.standin.faults import Consent, Refusal

__all__ = ["ColabStandIn", "Consent", "Refusal"]
