"""The scheduler: it leases trials from the database and runs them on workers.

It runs in a separate process from the API, because Ray changes a process's signal handlers and
environment, and exits when the cluster's head is lost. `supervisor` starts and restarts it. In the
in-process mode it runs on a thread of the calling process.
"""
