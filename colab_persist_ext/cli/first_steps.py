"""`init`, which leads through the set-up. Each step is saved as it ends, and a flag answers it."""

import os
import shlex
import sys
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Callable
from dataclasses import dataclass

from colab_persist_ext.cli import setup
from colab_persist_ext.cli.command import Manager, command
from colab_persist_ext.cli.questions import Questions
from colab_persist_ext.cli.terminal import Answer, Terminal
from colab_persist_ext.errors import ColabPersistError, InvalidRequestError
from colab_persist_ext.manager.arguments import check_store
from colab_persist_ext.presentation import flags
from colab_persist_ext.presentation.flags import Flag, switch
from colab_persist_ext.providers import provider_type
from colab_persist_ext.providers.hardware import Hardware
from colab_persist_ext.stores import storage_type

_TRADE_OFFS = {
    "drive": "No set-up. Each runtime needs a click, so a reclaim waits for you.",
    "bucket": "No clicks, so a night runs by itself. Needs S3 keys, which can be free.",
    "drive-api": "No clicks. Needs a Cloud project, and this computer awake.",
    "folder": "On this computer.",
}
_ENDPOINTS = """\
  Hugging Face   https://s3.hf.co/NAMESPACE
  Cloudflare R2  https://ACCOUNT_ID.r2.cloudflarestorage.com
  Amazon S3      leave it empty"""
_ADDRESSES = """\
  ntfy     https://ntfy.sh/TOPIC, to which its app subscribes. Pick one that nobody can guess.
  Others   a webhook of Slack or Discord, or your own"""
_KEY_ID, _SECRET, _NOTIFY = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "COLAB_PERSIST_NOTIFY"
_STEPS = {
    "login": "sign in to Google",
    "kernel": "add the Jupyter kernel",
    "notify": f"store the address in {_NOTIFY}, or ask for one",
    "live": "try it all on a CPU runtime",
}


@command(
    "init",
    Flag("--store", help=f"drive, drive-api, or s3://BUCKET/PREFIX with {_KEY_ID} and {_SECRET}"),
    Flag("--endpoint", metavar="URL", help="the bucket's, unless it is on Amazon S3"),
    Flag("--region", help="the bucket's"),
    Flag("--quota-project", metavar="NAME", help="the Cloud project for drive-api"),
    *(Flag(f"--{name}", action=BooleanOptionalAction, help=text) for name, text in _STEPS.items()),
    flags.LOGIN,
    switch("--no-input", "ask nothing, and do only what the flags say"),
    has_json=False,
)
def init(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Set up sign-in, a store, the kernel and notifications."""
    check_store(options.store)
    may_ask = sys.stdin.isatty() and not options.no_input
    named = (*_STEPS, "store", "endpoint", "region", "quota_project", "client_file", "provider")
    if not may_ask and all(getattr(options, name) is None for name in named):
        raise InvalidRequestError(
            "There is nobody to ask. Run it in a terminal, or give flags: see init --help."
        )
    try:
        return _Guide(options, manager, terminal, Questions(terminal), may_ask).lead()
    except (KeyboardInterrupt, EOFError):
        terminal.say("\nInterrupted. What was set up is kept, and init can be run again.")
        return Answer(None, exit_code=130)


@dataclass
class _Guide:
    _options: Namespace
    _manager: Manager
    _terminal: Terminal
    _ask: Questions
    _may_ask: bool

    def lead(self) -> Answer:
        provider = provider_type(self._manager.provider)
        if not provider.runs_here:
            self._sign_in()
        self._choose_store(provider.stores)
        self._add_kernel()
        self._choose_notifications()
        cost = "It is free here." if provider.runs_here else "It bills for those minutes."
        question = f"Try it all now, on a CPU runtime? {cost}"
        is_live = self._wants(self._options.live, question, False)
        asked = Namespace(live=is_live, unwatched=None, report=False)
        self._ask.tell()
        checked = setup.doctor.run(asked, self._manager, self._terminal)
        ending = (
            "Something above has failed. Mend it, and run colab-persist init again."
            if checked.exit_code
            else "Ready. Run a script with: colab-persist run train.py"
        )
        return Answer(None, f"{checked.text}\n\n{ending}", checked.exit_code)

    def _sign_in(self) -> None:
        flag = self._options.login
        if flag is None and self._options.client_file:
            flag = True
        if flag is None and self._manager.sign_in().verified:
            self._ask.tell("You are signed in to Google.")
        elif self._wants(flag, "Sign in to Google now?", True):
            self._until_it_works(
                lambda _: setup.login.run(self._options, self._manager, self._terminal)
            )

    def _choose_store(self, kinds: tuple[str, ...]) -> None:
        options, manager = self._options, self._manager
        details = (options.endpoint, options.region, options.quota_project, options.provider)
        if not (self._may_ask or options.store or any(details)):
            return
        default = str(manager.home_path / "store") if kinds[0] == "folder" else kinds[0]
        is_set = bool(manager.store) and storage_type(manager.store).kind in kinds
        before = manager.store if is_set else default
        store = options.store or before

        def choose(is_first: bool) -> None:
            nonlocal store
            if self._may_ask and not (is_first and options.store):
                store = self._ask_for_store(kinds, store, default)
            self._save_store(store, is_first)
            if store != before and (is_set or manager.jobs(cells=True)):
                self._ask.tell("Earlier projects stay where they are. To bring one along:")
                self._ask.tell(f"  colab-persist projects copy NAME --from {shlex.quote(before)}")

        self._until_it_works(choose)

    def _save_store(self, store: str, is_first: bool) -> None:
        options, keys = self._options, None
        if storage_type(store).needs_keys:
            keys = self._ask_for_keys(store, is_first)
        elif is_first and (options.endpoint or options.region):
            raise InvalidRequestError("--endpoint and --region need --store s3://BUCKET.")
        settings = {
            "provider": options.provider,  # Each has stores of its own, so they are saved together.
            "quota_project": options.quota_project or self._ask_for_cloud_project(store),
        }
        given = {name: value for name, value in settings.items() if value}
        self._manager.save_settings(store=store, keys=keys, **given)
        self._ask.tell(f"Checkpoints go to {store}.")
        if options.provider:
            self._ask.tell(f"The provider is {options.provider} from now on.")
        self._warn_if_overruled("store", store)

    def _ask_for_store(self, kinds: tuple[str, ...], present: str, default: str) -> str:
        self._ask.tell("\nWhere should checkpoints go?")
        was = storage_type(present).kind
        choices = {kind: text for kind, text in _TRADE_OFFS.items() if kind in kinds}
        kind = self._ask.choice("Store", choices, was if was in kinds else kinds[0])
        same = present if kind == was else ""
        if kind != "bucket":
            return (same or default) if kind == "folder" else kind
        address = self._ask.text("The bucket, as s3://BUCKET/PREFIX", same)
        return address if "://" in address else f"s3://{address}"

    def _ask_for_cloud_project(self, store: str) -> str:
        if not (self._may_ask and storage_type(store).needs_token):
            return ""
        question = "The Cloud project on which you enabled the Drive API"
        return self._ask.text(question, self._manager.quota_project or "")

    def _ask_for_keys(self, store: str, is_first: bool) -> dict[str, str]:
        """Keys are never flags, since a command line can be seen by others."""
        check_store(store)
        options, ask = self._options, self._ask
        # Of the two variables for an endpoint, this one comes first.
        place = {"AWS_ENDPOINT_URL_S3": options.endpoint, "AWS_REGION": options.region}
        place = {name: value for name, value in place.items() if value}
        if not self._may_ask:
            return (dict(os.environ) if os.environ.get(_KEY_ID) else {}) | place
        if known := self._manager.bucket_endpoint(store):
            question = f"Use the keys that this computer has, for {options.endpoint or known}?"
            if ask.yes(question, is_first):
                return place
        if not (is_first and options.endpoint):
            ask.tell(_ENDPOINTS)
            place["AWS_ENDPOINT_URL_S3"] = ask.text("Endpoint")
        if not (is_first and options.region):
            place["AWS_REGION"] = ask.text("Region", "us-east-1")
        return place | {_KEY_ID: ask.text("Access key id"), _SECRET: ask.secret("Secret key")}

    def _add_kernel(self) -> None:
        from colab_persist_ext.kernel.spec import install_spec, installed_specs

        if self._options.kernel is None and (present := installed_specs()):
            self._ask.tell(f"\nJupyter has the kernel {', '.join(present)}.")
            return
        hardware = Hardware.parse(self._manager.accelerator)
        question = f"Add a Jupyter kernel whose cells all run on {hardware}?"
        if self._wants(self._options.kernel, question, True):
            _, title = install_spec(hardware, [], [])
            self._ask.tell(f'Choose the kernel "{title}" in JupyterLab or VS Code.')

    def _choose_notifications(self) -> None:
        manager, flag = self._manager, self._options.notify
        question = (
            "Keep sending notifications?"
            if manager.notify
            else "Send a message to your phone when long work ends or fails?"
        )
        if flag is None and not self._may_ask:
            return
        if not self._wants(flag, question, bool(manager.notify)):
            if manager.notify:
                manager.save_settings(notify=None)
                self._ask.tell("No notifications will be sent.")
                self._warn_if_overruled("notify", None)
            return

        def choose(is_first: bool) -> None:
            address = manager.notify
            if self._may_ask and not (is_first and flag and address):
                self._ask.tell(_ADDRESSES)
                keeps = ", or Enter for the present one" if address else ""
                address = self._ask.secret(f"Address{keeps}") or address
            if not address:
                raise InvalidRequestError(f"There is no address. Give one, or set {_NOTIFY}.")
            manager.save_settings(notify=address)
            self._ask.tell("The address is stored privately.")
            self._warn_if_overruled("notify", address)

        self._until_it_works(choose)

    def _wants(self, flag: bool | None, question: str, default: bool) -> bool:
        if flag is not None or not self._may_ask:
            return bool(flag)
        self._ask.tell()
        return self._ask.yes(question, default)

    def _until_it_works(self, step: Callable[[bool], object]) -> None:
        """`step` is told whether this is its first try."""
        is_first = True
        while True:
            try:
                step(is_first)
                return
            except ColabPersistError as error:
                if not self._may_ask:
                    raise
                self._terminal.say(error.args[0])
            if not self._ask.yes("Try again?", True):
                self._ask.tell("That stays as it was.")
                return
            is_first = False

    def _warn_if_overruled(self, setting: str, value: str | None) -> None:
        variable = f"COLAB_PERSIST_{setting.upper()}"
        if (found := os.environ.get(variable)) and found != value:
            self._terminal.say(f"Warning: {variable} is set, and overrules this. Unset it.")
