from google.colab import _message, _service, errors


def authenticate_user(clear_output=True, project_id=None):
    if _service.post("/user-credentials"):
        return
    _message.blocking_request("request_auth", {"authType": "auth_user_ephemeral"}, None)
    if not _service.post("/user-credentials"):
        raise errors.AuthorizationError("The VM has no credentials of the user's.")
