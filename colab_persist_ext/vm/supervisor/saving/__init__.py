"""When and how the projects on this runtime are saved."""
