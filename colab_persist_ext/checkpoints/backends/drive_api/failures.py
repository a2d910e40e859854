"""What Drive's refusals mean, and what the user can do about each."""

import re

import requests

from colab_persist_ext.advice import Remedy, remedy
from colab_persist_ext.checkpoints.backends.drive_api.access import DriveAccess
from colab_persist_ext.errors import StoreError

FULL = "Drive is full. Free some space there (empty the bin too), then try again."
_RATE_LIMITS = {"rateLimitExceeded", "userRateLimitExceeded"}
_SESSION_ID = re.compile(r"(upload_id=)[^&\s\"']+")


class TransientError(StoreError):
    """The request may or may not have taken effect, and another try may work."""


class NotFoundError(StoreError):
    """The file, its folder or the upload session is gone."""


def without_session_id(text: str) -> str:
    return _SESSION_ID.sub(r"\1...", text)


def explain(response: requests.Response, access: DriveAccess) -> StoreError:
    """The error for a refusal. Drive's message is left out, as it can hold a secret address."""
    status, reason = response.status_code, _reason(response)
    answer = f"Drive answered {status} {reason}".strip()
    if status == 429 or reason in _RATE_LIMITS:
        return TransientError(
            f"{answer}: a rate limit, or the daily limit of 750 GB of uploads. Try again later."
        )
    if status == 408 or status >= 500:
        return TransientError(f"{answer}. Try again later.")
    if status in (404, 410):
        return NotFoundError(f"{answer}: a file or folder was removed meanwhile. Try again.")
    if reason == "storageQuotaExceeded":
        return StoreError(FULL)
    return StoreError(f"{answer}.", _next_step(status, reason, access.quota_project))


def _next_step(status: int, reason: str, project: str | None) -> str | Remedy:
    if reason == "accessNotConfigured":
        enable = f"`gcloud services enable drive.googleapis.com --project {project or 'PROJECT'}`"
        if project:
            return f"The Drive API is not enabled on {project}. Enable it with {enable}."
        return (
            f"The Drive API needs a Cloud project of your own. Enable it there with {enable}, "
            "and set quota_project to that project."
        )
    if reason == "insufficientPermissions":
        return remedy("The sign-in lacks the drive.file permission. Grant it with {}.", "login")
    if reason in ("dailyLimitExceeded", "downloadQuotaExceeded"):
        return "A daily limit is used up. Try again tomorrow."
    if reason == "domainPolicy":
        return "Your organization forbids Drive apps. Ask its administrator, or use the mount."
    if status == 403 and project:
        return f"Check that quota_project ({project}) names a project that this account may use."
    return remedy("Check the sign-in with {}, and the drive_url setting.", "login")


def _reason(response: requests.Response) -> str:
    try:
        reason = str(response.json()["error"]["errors"][0]["reason"])
    except (ValueError, LookupError, TypeError):
        return ""
    return reason if reason.isalpha() else ""
