"""The table of contract cases: for each rule, calls that use it."""

from typing import NamedTuple

CASES = []


class Case(NamedTuple):
    rule: str
    function: object
    shapes: tuple
    supports_vmap: bool


def register_case(rule, function, *shapes, supports_vmap=True):
    """Add a case. `function` takes a normal random tensor for each shape, by default (3, 4)."""
    shapes = shapes or ((3, 4),) * function.__code__.co_argcount
    CASES.append(Case(rule, function, shapes, supports_vmap))


def register_calls(
    namespace, names, *args, shapes=((3, 4),), domain=lambda x: x, prefix="", rule=None, **kwargs
):
    """Add a case for each function in `names`, all with the same arguments."""

    def add_case(name):
        function = getattr(namespace, name)
        register_case(
            rule or prefix + name, lambda *xs: function(*map(domain, xs), *args, **kwargs), *shapes
        )

    for name in names.split():
        add_case(name)


def make_positive(x):
    return x.square() + 0.5


def map_to_unit_interval(x):
    return x.sigmoid()
