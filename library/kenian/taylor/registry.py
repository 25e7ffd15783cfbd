"""The table of rules, keyed by the names of PyTorch's built-in operations.

One name covers the function, the method and their in-place forms. Functions that PyTorch writes
in Python, such as most of `torch.nn.functional`, need no rule: the engine traces their bodies.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

type Op = Callable[..., Any]


class Rule(NamedTuple):
    """How one operation acts on jets."""

    run: Op
    is_composite: bool
    supports_complex: bool


RULES: dict[str, Rule] = {}


def register_rule[F: Op](names: str, *, supports_complex: bool = False) -> Callable[[F], F]:
    """Register `run(op, *args, **kwargs)`, which receives jets for the perturbed tensors.

    `op` is the operation itself, out of place. A rule returns `NotImplemented` for arguments
    that it does not cover. Its parameters have PyTorch's names, since callers use keywords.
    """
    return _create_registrar(names, is_composite=False, supports_complex=supports_complex)


def register_composite[F: Op](names: str) -> Callable[[F], F]:
    """Register a definition of the operation in terms of others, on ordinary tensors."""
    return _create_registrar(names, is_composite=True, supports_complex=False)


def _create_registrar[F: Op](
    names: str, *, is_composite: bool, supports_complex: bool
) -> Callable[[F], F]:
    def register_function(run: F) -> F:
        for name in names.split():
            assert name not in RULES, f"two rules for {name}"
            RULES[name] = Rule(run, is_composite, supports_complex)
        return run

    return register_function
