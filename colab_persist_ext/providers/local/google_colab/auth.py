def authenticate_user(clear_output: bool = True, project_id: str | None = None) -> None:
    print("This is a rehearsal, so nobody was signed in to Google.")
