"""What this computer has on record: allocations, jobs and last known checkpoints."""
