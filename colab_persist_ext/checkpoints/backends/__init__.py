"""The places where checkpoints are kept, behind one interface."""
