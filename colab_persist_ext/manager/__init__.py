"""`SessionManager`, in `session`, and the parts behind it."""
