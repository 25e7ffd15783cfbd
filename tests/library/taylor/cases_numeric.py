"""Contract cases for arithmetic, pointwise functions, selections and statistics."""

import torch
from torch import linalg, special
from torch.nn import functional as F

from tests.library.taylor.cases import (
    make_positive,
    map_to_unit_interval,
    register_calls,
    register_case,
)

PAIR_SHAPES = [(3, 4), (4,)]
INDICES = torch.tensor([[0, 2], [1, 1], [3, 0]])


def make_positive_definite(x):
    return x @ x.mT + torch.eye(3)


register_calls(torch, "add sub subtract rsub mul multiply", shapes=PAIR_SHAPES)
register_calls(torch, "add sub rsub", shapes=PAIR_SHAPES[::-1], alpha=2.5)
register_calls(torch, "add sub rsub mul div", 1.5)
register_calls(torch, "div divide true_divide", shapes=PAIR_SHAPES, domain=make_positive)
register_calls(torch, "pow", shapes=PAIR_SHAPES, domain=map_to_unit_interval)
register_case("rsub", lambda x: 2 - x)
register_case("reciprocal", lambda x: 2 / make_positive(x))
register_case("add", lambda x: x.sum() + torch.arange(3))
register_case("div", lambda x, y: x * torch.div(x, y, rounding_mode="floor"))
register_case("pow", lambda x: 2**x)
register_case("pow", lambda x: x.relu() ** 2 + x.relu() ** 1 + x**0 + x**3 / 9)
register_case("pow", lambda x: make_positive(x) ** -1.5)
register_case("addcmul", lambda x, y, z: x.addcmul(y, z, value=2))
register_case("addcdiv", lambda x, y, z: x.addcdiv(y, make_positive(z), value=2))
register_case("lerp", lambda x, y, z: x.lerp(y, z))
for _step in (torch.floor, torch.ceil, torch.round, torch.trunc, torch.sign):
    register_case(_step.__name__, lambda x, step=_step: x * step(x), (3, 4))
register_case("floor_divide", lambda x: x * (x.detach() // 0.7))
register_case("bernoulli", lambda x: x * torch.bernoulli(x.sigmoid()), supports_vmap=False)
register_case("normal", lambda x: x * x.clone().normal_(), supports_vmap=False)
register_case("uniform", lambda x: x * x.clone().uniform_(), supports_vmap=False)

register_calls(torch, "square exp sin cos erf sigmoid tanh relu abs absolute selu celu")
register_calls(torch, "atan sinh cosh asinh expm1 exp2 erfc sinc frac nan_to_num")
register_calls(
    torch, "sqrt rsqrt reciprocal log log1p log2 log10 lgamma digamma", domain=make_positive
)
register_calls(torch, "tan asin acos atanh logit erfinv", domain=map_to_unit_interval)
register_calls(torch, "acosh", domain=lambda x: make_positive(x) + 1)
register_calls(torch, "atan2 hypot logaddexp maximum minimum fmax fmin max min", shapes=PAIR_SHAPES)
register_calls(torch, "xlogy remainder fmod", shapes=PAIR_SHAPES, domain=make_positive)
register_calls(special, "erf expit ndtr log_ndtr entr", prefix="special_", domain=make_positive)
register_calls(F, "silu gelu softplus elu leaky_relu hardtanh mish glu hardshrink softshrink")
register_calls(F, "relu6 hardsigmoid hardswish", domain=lambda x: 4 * x)
register_calls(
    F, "relu silu elu selu celu leaky_relu hardtanh mish", inplace=True, domain=torch.clone
)
register_calls(F, "gelu", approximate="tanh")
register_calls(F, "softplus", 2, 1)
register_calls(F, "elu celu leaky_relu", 0.3)
register_calls(F, "threshold", 0.2, -1.0)
register_calls(F, "logsigmoid", rule="log_sigmoid")
register_calls(F, "prelu", shapes=[(2, 3, 4), (3,)])
register_calls(F, "prelu", shapes=[(4,), (1,)])
register_calls(torch, "clamp clip", -0.5, 0.7)
register_calls(torch, "clamp_min clamp_max", 0.2)
register_case("clamp", lambda x, y: x.clamp(min=y))

register_calls(torch, "max min amax amin median prod nansum nanmean sort cov")
register_calls(torch, "max min cummax cummin amax cumprod logcumsumexp", 0)
register_calls(torch, "max", dim=1, keepdim=True)
register_calls(torch, "sort", 0, True)
register_calls(torch, "sort", stable=True, descending=True)
register_calls(torch, "topk kthvalue", 2)
register_calls(torch, "median", 0)
register_calls(torch, "max var", axis=1, keepdims=True)
register_case(
    "scatter_reduce", lambda x, y: x.scatter_reduce(1, INDICES, y, "amax"), (3, 4), (3, 2)
)
register_case(
    "scatter_reduce", lambda x, y: x.scatter_reduce(1, INDICES, y, "mean"), (3, 4), (3, 2)
)

register_calls(torch, "softmax log_softmax logsumexp", 0)
register_calls(special, "softmax log_softmax logsumexp", -1, prefix="special_")
register_calls(torch, "logsumexp", (0, 1), keepdim=True)
register_case(
    "softmax", lambda x: F.softmax(x.masked_fill(x < x.mean(), -torch.inf), 1, dtype=x.dtype)
)
register_calls(torch, "var std var_mean std_mean")
register_calls(torch, "var", False)
register_calls(torch, "std", 1, False, True)
register_calls(torch, "var_mean", dim=(0, 1), correction=2, keepdim=True)
for _order in (2, 1, 3, torch.inf, -torch.inf):
    register_calls(linalg, "vector_norm norm", _order, 1, prefix="linalg_")
register_calls(linalg, "norm", prefix="linalg_")
register_case("linalg_vector_norm", lambda x: x.norm() * F.normalize(x * torch.arange(3)[:, None]))
register_calls(F, "cosine_similarity pairwise_distance", shapes=[(3, 4), (1, 4)])
register_calls(torch, "cdist", shapes=[(3, 4), (2, 4)])

register_calls(torch, "inverse", domain=make_positive_definite)
register_calls(torch, "matrix_exp", shapes=[(3, 3)])
register_calls(linalg, "inv cholesky", prefix="linalg_", domain=make_positive_definite)
register_calls(linalg, "matrix_exp", prefix="linalg_", shapes=[(3, 3)])
register_calls(linalg, "matrix_power", 2, prefix="linalg_", shapes=[(3, 3)])
register_case(
    "linalg_solve", lambda a, b: linalg.solve(make_positive_definite(a), b), (2, 3, 4), (2, 3)
)
register_case(
    "linalg_solve", lambda a, b: linalg.solve(make_positive_definite(a), b), (2, 3, 4), (3,)
)
register_case("linalg_solve", lambda a, b: linalg.solve(make_positive_definite(a), b))
register_case(
    "linalg_solve_triangular",
    lambda a, b: linalg.solve_triangular(make_positive_definite(a), b, upper=True),
)
register_calls(torch, "slogdet logdet", domain=make_positive_definite)
register_calls(
    linalg,
    "slogdet matrix_norm",
    prefix="linalg_",
    shapes=[(2, 3, 3)],
    domain=make_positive_definite,
)
register_case("linalg_multi_dot", lambda x, y: linalg.multi_dot([x, y.T, x]) / 4)
register_case("dist", lambda x, y: torch.dist(x, y, 3))
register_case("aminmax", lambda x: x.aminmax(dim=0))
register_case("prod", lambda x: x.relu().prod(0, True) + x)
register_case("cumprod", lambda x: torch.cat([x, x.relu()], 1).cumprod(1))
