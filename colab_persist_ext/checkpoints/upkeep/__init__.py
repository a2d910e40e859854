"""Keeping a store small and sound: pruning, compacting, verifying and copying."""
