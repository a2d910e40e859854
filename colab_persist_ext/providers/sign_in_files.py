"""The paths of Google sign-ins, which providers read and which saves and transfers leave out."""

import os
from pathlib import Path

# Relative to a home folder and to gcloud's configuration folder.
CLI_TOKEN_FILE = Path(".config", "colab-cli", "token.json")
ADC_FILE = Path("application_default_credentials.json")


def own_sign_in(home: Path) -> Path:
    """Where `login` leaves its result."""
    return home / "credentials.json"


def colab_cli_sign_in() -> Path:
    return Path.home() / CLI_TOKEN_FILE


def default_credentials() -> Path:
    if named := os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        return Path(named)
    if folder := os.environ.get("CLOUDSDK_CONFIG"):
        return Path(folder) / ADC_FILE
    if os.name == "nt" and (roaming := os.environ.get("APPDATA")):
        return Path(roaming, "gcloud") / ADC_FILE
    return Path.home() / ".config" / "gcloud" / ADC_FILE
