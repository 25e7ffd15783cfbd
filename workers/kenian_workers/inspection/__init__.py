"""Inspect a workload before any trial, for the planner and the trial cache."""
