"""Getting the machine of one key, without ever paying for two."""

import math
import time

from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.errors import ColabPersistError, ProviderError
from colab_persist_ext.providers.colab.assignments import assign_query, refusal_in
from colab_persist_ext.providers.colab.tunnel import RETRIES, Reply, Tunnel
from colab_persist_ext.providers.hardware import Hardware

# Two racing POSTs might make two machines, so after an unanswered one we wait this many seconds for
# its machine before we send another.
PATIENCE = 120
_MAX_POLL_PAUSE = 5
_POST_TIMEOUT = 600  # A request for an A100 has been seen to take nine minutes.


class AssignRequest:
    """One attempt to get a machine. A POST is sent only after a GET has found none for the key."""

    def __init__(
        self,
        tunnel: Tunnel,
        key: str,
        hardware: Hardware,
        timeout: float = math.inf,
        version: str | None = None,
    ) -> None:
        self._tunnel = tunnel
        self._query = assign_query(key, hardware, version)
        self._hardware = hardware
        self._deadline = time.monotonic() + timeout
        self._in_doubt = False

    def look(self) -> Reply:
        """The reply holds `endpoint` if the machine exists, and else the `token` for a POST."""
        return self._tunnel.call("assign", self._query, deadline=self._deadline)

    def obtain(self) -> Reply:
        """Return a reply that holds an `endpoint`."""
        try:
            return self._obtain()
        except ColabPersistError as error:
            if not self._in_doubt:
                raise
            # A refusal would promise that no machine comes, and the earlier POST may yet make one.
            raise ProviderError(error, "An earlier request got no clear answer.") from error

    def _obtain(self) -> Reply:
        for _ in RETRIES.until(self._deadline).attempts():
            if _grants(found := self.look()) or _grants(found := self._post(found)):
                return found
            failure, found = self._settle(found)
            if _grants(found):
                return found
        raise failure

    def _post(self, offer: Reply) -> Reply:
        if not offer.xsrf:
            # A 429 or 503 from the look-up is an outage, and does not mean "out of stock".
            refusal = offer.status not in (429, 503) and refusal_in(offer, self._hardware)
            raise refusal or offer.failure(f"ask for the {self._hardware} runtime")
        timeout = min(max(self._deadline - time.monotonic(), 1), _POST_TIMEOUT)
        return self._tunnel.call_once("assign", self._query, xsrf=offer.xsrf, timeout=timeout)

    def _settle(self, posted: Reply) -> tuple[ColabPersistError, Reply]:
        """After a failed POST, raise a final refusal, or return the error and a fresh look-up."""
        if posted.status == 401:  # The token may merely have run out since the GET.
            return self._tunnel.rejection(), self.look()
        refusal = refusal_in(posted, self._hardware)
        if refusal and posted.status != 503:
            raise refusal
        was_in_doubt, self._in_doubt = self._in_doubt, True
        if not refusal:
            return posted.failure(f"get the {self._hardware} runtime"), self._await_machine()
        # A 503 means "out of stock", or that the grant's reply was lost. A look-up tells which.
        found = self.look()
        self._in_doubt = was_in_doubt or not found.ok
        return refusal, found

    def _await_machine(self) -> Reply:
        for _ in Backoff(0.1, _MAX_POLL_PAUSE, PATIENCE).until(self._deadline).attempts():
            if _grants(found := self.look()):
                break
        return found


def _grants(reply: Reply) -> bool:
    return reply.ok and isinstance(reply.body.get("endpoint"), str)
