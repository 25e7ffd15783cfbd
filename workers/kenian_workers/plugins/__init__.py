"""The declarations of built-in and plug-in workloads and optimizers, and their registry."""
