"""Google's OAuth server: the consent page of an installed app, and the token endpoint."""

import base64
import hashlib
import json

from tornado.httputil import url_concat

from tests.standin.web import Handler

CLIENT = {"client_id": "stand-in-client", "client_secret": "stand-in-client-secret"}
EMAIL_SCOPE = "https://www.googleapis.com/auth/userinfo.email"
SCOPES = (
    "openid",
    EMAIL_SCOPE,
    "https://www.googleapis.com/auth/colaboratory",
    "https://www.googleapis.com/auth/drive.file",
)


class Authorize(Handler):
    """Stands for a person who signs in and agrees to everything."""

    service = "oauth"

    def get(self):
        redirect = self.get_argument("redirect_uri")
        scopes = tuple(self.get_argument("scope").split())
        code = self.colab.codes.issue((redirect, self.get_argument("code_challenge"), scopes))
        self.redirect(url_concat(redirect, {"code": code, "state": self.get_argument("state")}))


class Token(Handler):
    service = "oauth"

    def post(self):
        in_form = {name: self.get_body_argument(name, None) for name in CLIENT}
        basic = "Basic " + base64.b64encode(":".join(CLIENT.values()).encode()).decode()
        if in_form != CLIENT and self.request.headers.get("Authorization") != basic:
            self._refuse("invalid_client", 401)
        elif self.get_body_argument("grant_type") == "authorization_code":
            self._redeem_code()
        else:
            self._refresh()

    def _redeem_code(self):
        digest = hashlib.sha256(self.get_body_argument("code_verifier").encode()).digest()
        challenge = base64.urlsafe_b64encode(digest).decode().rstrip("=")
        *proof, scopes = self.colab.codes.subject(self.get_body_argument("code")) or [None]
        if proof != [self.get_body_argument("redirect_uri"), challenge]:
            self._refuse("invalid_grant")
        else:
            self._grant(scopes, refresh_token=self.colab.refresh_tokens.issue(scopes))

    def _refresh(self):
        granted = self.colab.refresh_tokens.subject(self.get_body_argument("refresh_token"))
        asked = tuple(self.get_body_argument("scope", "").split())
        if granted is None or self.faults.sign_in_revoked:
            self._refuse("invalid_grant")
        elif not set(asked) <= set(granted):
            self._refuse("invalid_scope")
        else:
            self._grant(asked or granted)

    def _grant(self, scopes, **more):
        token = self.colab.access_tokens.issue(scopes)
        if self.get_body_argument("refresh_token", None) in self.colab.strangers:
            self.colab.strangers.add(token)
        if "openid" in scopes:
            more["id_token"] = _id_token("stranger" if token in self.colab.strangers else "owner")
        self.finish({"access_token": token, "expires_in": 3600, "scope": " ".join(scopes), **more})

    def _refuse(self, error, status=400):
        self.set_status(status)
        self.finish({"error": error})


def _id_token(subject):
    parts = ({"alg": "none"}, {"sub": subject}, {})
    encoded = (base64.urlsafe_b64encode(json.dumps(part).encode()).rstrip(b"=") for part in parts)
    return b".".join(encoded).decode()


ROUTES = [("/oauth/authorize", Authorize), ("/oauth/token", Token)]
