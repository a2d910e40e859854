"""Work that needs no client, and whether its end releases the runtime."""
