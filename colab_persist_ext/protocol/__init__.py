"""Every message between client, supervisor and agent. `calls` lists them."""
