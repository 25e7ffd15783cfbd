"""One module for each family of operations. Importing them fills `registry.RULES`."""

from kenian.taylor.rules import (  # noqa: F401
    activations,
    algebra,
    arithmetic,
    attention,
    dense,
    dropout,
    fallback,
    linear,
    losses,
    multilinear,
    normalization,
    pointwise,
    recurrent,
    selection,
    softmax,
    statistics,
)
