"""The process by which a runtime looks after itself: saves, jobs and its own release."""
