"""Spaces timed saves so that a large file rewritten every minute does not fill the store."""

from ..errors import InvalidRequestError


class Pacer:
    """Each save is paid off at `bytes_per_hour`, and the next waits until it has been."""

    def __init__(self, interval: float, bytes_per_hour: int) -> None:
        if bytes_per_hour <= 0:
            raise InvalidRequestError(
                f"The budget of timed saves is {bytes_per_hour} bytes an hour. Make it positive."
            )
        self.base = interval
        self.bytes_per_hour = bytes_per_hour
        self._debt_seconds = 0.0
        self._recorded_at = 0.0
        self._last_was_outsized = False

    @property
    def interval(self) -> float:
        """Seconds from the last recorded save to the next timed one."""
        return max(self.base, self._debt_seconds)

    def record(self, bytes_written: int, now: float) -> None:
        cost = 3600 * bytes_written / self.bytes_per_hour
        outsized = cost > 3600
        if outsized and not self._last_was_outsized:
            cost = 3600  # One large download must not leave the rest of the day unsaved.
        unpaid = max(0.0, self._debt_seconds - max(0.0, now - self._recorded_at))
        self._debt_seconds, self._recorded_at = unpaid + cost, now
        if bytes_written:
            self._last_was_outsized = outsized
