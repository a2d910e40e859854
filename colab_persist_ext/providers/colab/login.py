"""Signs the user in to Google. We have no OAuth client, so we borrow a tool's or use the user's."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.errors import SignInError
from colab_persist_ext.providers.colab import google_tools, own_client
from colab_persist_ext.providers.sign_in_files import own_sign_in


def login(
    home: Path,
    *,
    show: Callable[[str], None],
    ask: Callable[[str], str],
    client_file: Path | None = None,
) -> None:
    """Leave a sign-in in `home`. An earlier one stays unless this succeeds.

    `show` gets lines for the user to read. `ask` gets a prompt, and returns an answer that
    should not be echoed.
    """
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="login-", dir=home, ignore_cleanup_errors=True)
    except OSError as error:
        raise SignInError(
            f"Cannot keep a sign-in in {home}: {error.strerror}. Choose another `home`."
        ) from error
    with scratch as folder:
        if client_file:
            user = own_client.sign_in(client_file.expanduser(), show, ask)
        else:
            user = google_tools.sign_in(Path(folder).resolve(), show, ask)
    write_atomically(own_sign_in(home), json.dumps({"type": "authorized_user", **asdict(user)}))
    show(f"Signed in. The credentials are in {own_sign_in(home)}.")
