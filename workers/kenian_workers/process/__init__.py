"""The processes of a worker, and their messages.

The scheduler and the actor import this package without torch. Only `execution`, `group` and the
methods of `in_process` use torch.
"""
