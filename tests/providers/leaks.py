def assert_no_leak(secrets, error):
    """Look wherever a debugger or an error reporter would: the whole chain, and its attributes."""
    while error:
        request = getattr(error, "request", None)
        text = repr([error, vars(error), request and vars(request)])
        assert [secret for secret in secrets if secret in text] == []
        error = error.__cause__ or error.__context__
