# A sample for ~/.ipython/profile_default/ipython_config.py. The values shown are the defaults.
# These settings reach notebooks only. To share them with the command line and the MCP server,
# put them in config.json instead: see docs/reference/settings.md.

c = get_config()  # noqa: F821

# "local" rehearses on this computer, free and without sign-in.
# c.SessionManager.provider = "colab"

# What a cell gets when it names no hardware and no project.
# c.SessionManager.accelerator = "L4"
# c.SessionManager.project = "default"

# Seconds between timed checkpoints, and of idleness before a runtime releases itself.
# c.SessionManager.checkpoint_seconds = 60
# c.SessionManager.idle_seconds = 900

# Limits for one runtime, in seconds and in compute units. It saves before it goes.
# c.SessionManager.max_seconds = None
# c.SessionManager.max_units = None

# More to leave out of checkpoints, as in .gitignore. "!pattern" brings something back.
# c.SessionManager.exclude = []

# Whether checkpoints hold the kernel's variables as well as its files.
# c.SessionManager.save_variables = True
