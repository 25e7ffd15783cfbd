"""Classify the functions that PyTorch passes to a mode by how the engine handles them."""

import re
from enum import Enum, auto
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any, NamedTuple

from torch import Tensor

from kenian.taylor import rules  # noqa: F401  (the import fills RULES)
from kenian.taylor.registry import RULES, Op, Rule
from kenian.torch_internals import strip_override_checks


class OperationKind(Enum):
    """What the engine does with a call that involves a perturbed tensor."""

    METADATA = auto()  # call it unchanged: the result does not depend on element values
    FACTORY = auto()  # creates a constant with the shape or dtype of its argument
    RULE = auto()  # apply its rule
    PYTHON = auto()  # run its Python body under the mode
    TO_PYTHON = auto()  # converts a tensor to Python numbers or a NumPy array
    HOOK = auto()  # registers a gradient hook
    ASSIGN = auto()  # tensor.data = other
    BACKWARD = auto()  # runs a backward pass inside the model
    UNKNOWN = auto()  # call it, and raise if the loss depends on the result


class Operation(NamedTuple):
    """A classified function. `call` is its out-of-place form, or its Python body."""

    name: str
    kind: OperationKind
    call: Op
    rule: Rule | None = None
    in_place: bool = False


_INERT = """
    shape size dim ndim ndimension numel nelement device layout stride storage_offset names
    requires_grad requires_grad_ retain_grad grad grad_fn is_leaf _base _version __len__ __set__
    __repr__ __format__ __hash__ is_contiguous is_floating_point is_complex is_cuda is_nested
    is_sparse _set_grad_enabled
"""
_FACTORIES = """
    zeros_like ones_like empty_like rand_like randn_like randint_like new_zeros new_ones new_empty
    new_empty_strided
"""
_KINDS = {
    **dict.fromkeys(_FACTORIES.split(), OperationKind.FACTORY),
    **dict.fromkeys(_INERT.split(), OperationKind.METADATA),
    **dict.fromkeys(
        ["item", "tolist", "numpy", "__float__", "__complex__"], OperationKind.TO_PYTHON
    ),
    **dict.fromkeys(["__deepcopy__", "__reduce_ex__", "__dlpack__"], OperationKind.UNKNOWN),
    "register_hook": OperationKind.HOOK,
    "backward": OperationKind.BACKWARD,
}
_BUILTIN_TYPES = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_PYTHON_WITH_RULE = re.compile("^(einsum|unflatten|log_likelihood)$|max_pool")


@lru_cache(maxsize=4096)
def classify_operation(func: Op) -> Operation:
    """Return how the engine handles `func`."""
    name = getattr(func, "__name__", repr(func))
    is_builtin = isinstance(func, _BUILTIN_TYPES)
    if name == "__set__" and func == Tensor.data.__set__:  # type: ignore[attr-defined]
        return Operation("data", OperationKind.ASSIGN, func, None, in_place=True)
    if name == "__get__":  # a property
        owner: Any = func.__self__  # type: ignore[attr-defined]
        name, is_builtin = getattr(owner, "__name__", name), True
    elif not is_builtin and not isinstance(func, FunctionType):  # such as a torch.ops operator
        return Operation(
            str(func), OperationKind.UNKNOWN, func, None, name.split(".")[0].endswith("_")
        )
    elif getattr(func, "__module__", None) == "torch.autograd" and name == "grad":
        return Operation("torch.autograd.grad", OperationKind.BACKWARD, func)
    if name in _KINDS:
        return Operation(name, _KINDS[name], func)
    if not is_builtin and not _PYTHON_WITH_RULE.search(name):
        return Operation(name, OperationKind.PYTHON, strip_override_checks(func))
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    rule = RULES.get(name[:-1] if in_place and name != "__setitem__" else name)
    kind = OperationKind.UNKNOWN if rule is None else OperationKind.RULE
    return Operation(name, kind, _make_functional(func) if in_place else func, rule, in_place)


def _make_functional(func: Op) -> Op:
    """Return the out-of-place form of an in-place operation."""

    def call_operation(target: Any, *args: Any, **kwargs: Any) -> Any:
        target = target.clone()
        func(target, *args, **kwargs)
        return target

    return call_operation
