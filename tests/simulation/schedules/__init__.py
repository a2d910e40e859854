"""Random schedules in one process, on the controlled clock. A seed replays one exactly."""
