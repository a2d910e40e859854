"""The ways in which Drive is known to misbehave, as switches."""

from dataclasses import dataclass, field

from tests.drive_standin.protocol import ApiError

REFUSALS = {
    "rate_limit": (403, "userRateLimitExceeded", "User rate limit exceeded."),
    "too_many_requests": (429, "rateLimitExceeded", "Too many requests."),
    "server_error": (503, "backendError", "Backend Error"),
    "missing_scope": (403, "insufficientPermissions", "Insufficient authentication scopes."),
    "foreign_project": (403, "forbidden", "Caller does not have permission to use project."),
}
MISHAPS = {
    "lost_reply": "the request takes effect, and the connection closes without a reply",
    "cut_reply": "the connection closes halfway through the reply's body",
    "expired_upload": "the upload session is gone",
    "short_write": "only the first half of a chunk is kept",
    "corruption": "the last byte of an upload is changed",
    "ignored_range": "a ranged download gets the whole file",
}


@dataclass
class _Rule:
    fault: str
    operation: str | None
    times: float
    every: int
    seen: int


@dataclass
class Faults:
    page_size: int = 1000
    empty_pages: bool = False  # every other page of a listing holds nothing
    list_lag: int = 0  # how many listings leave a new file out
    omit_sha256: bool = False
    quota_bytes: int | None = None
    quota_project: str | None = None  # the one project on which the API is enabled
    download_bytes_per_second: float | None = None
    fired: list[str] = field(default_factory=list)
    _rules: list[_Rule] = field(default_factory=list)

    def inject(self, fault, operation=None, *, times=1, after=0, every=1):
        """Spare `after` requests, then hit every `every`-th, `times` times (may be `math.inf`).

        `operation` is the name of a method in `api.ROUTES`, and defaults to all.
        """
        assert fault in REFUSALS or fault in MISHAPS, fault
        self._rules.append(_Rule(fault, operation, times, every, -after))

    def clear(self):
        self._rules.clear()

    def draw(self, operation):
        """Raise the refusal that is due for this request, or return the mishap that is."""
        matching = [rule for rule in self._rules if rule.operation in (None, operation)]
        for rule in matching:
            rule.seen += 1
        for rule in matching:
            if rule.times > 0 and rule.seen > 0 and rule.seen % rule.every == 0:
                rule.times -= 1
                self.fired.append(rule.fault)
                if rule.fault in REFUSALS:
                    raise ApiError(*REFUSALS[rule.fault])
                return rule.fault
        return None
