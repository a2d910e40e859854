"""Spaces timed saves so that a large file rewritten every minute does not fill the store."""

import math

from colab_persist_ext.errors import InvalidRequestError


class Pacer:
    """Treats the bytes that a save rewrites as a debt, which delays the next save until it is paid.

    It is paid at `bytes_per_hour`, or at `allowance` if the store's free space allows less.
    """

    def __init__(self, interval: float, bytes_per_hour: int) -> None:
        if bytes_per_hour <= 0:
            raise InvalidRequestError(
                f"The budget of timed saves is {bytes_per_hour} bytes an hour. Make it positive."
            )
        self.base = interval
        self.bytes_per_hour = bytes_per_hour
        self.allowance = math.inf
        self._debt = 0.0  # The unpaid bytes times 3600. Divided by the rate, it gives seconds.
        self._recorded_at = 0.0
        self._last_was_outsized = False

    @property
    def interval(self) -> float:
        """Seconds from the last recorded save to the next timed one."""
        return max(self.base, self._debt / self._rate)

    def record(self, bytes_rewritten: int, now: float) -> None:
        cost = bytes_rewritten
        outsized = cost > self.bytes_per_hour
        if outsized and not self._last_was_outsized:
            # One huge rewrite must not leave the rest of the day unsaved.
            cost = self.bytes_per_hour
        paid = max(0.0, now - self._recorded_at) * self._rate
        self._debt, self._recorded_at = max(0.0, self._debt - paid) + 3600 * cost, now
        if bytes_rewritten:
            self._last_was_outsized = outsized

    @property
    def _rate(self) -> float:
        return min(self.bytes_per_hour, self.allowance)
