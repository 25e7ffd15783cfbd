"""Workloads that are a user's own training loop: a function, or a command that runs a script."""
