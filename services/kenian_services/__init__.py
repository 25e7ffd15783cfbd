"""The service: API, store, planner and scheduler. None of it imports torch."""
