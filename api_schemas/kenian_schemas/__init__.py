"""The documents that clients, the service and its workers exchange.

Workers run without pydantic, so the catalog, the tasks and their validation are plain Python.
"""
