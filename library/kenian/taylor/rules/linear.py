"""Operations that are linear in their tensors, and so apply to each coefficient separately."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kenian.taylor.arguments import find_jets, get_values, is_continuous, zip_results
from kenian.taylor.jet import Jet, Operand, apply_linear_map, lift_to_jet, propagate_linearly
from kenian.taylor.precision import HALF_DTYPES
from kenian.taylor.registry import Op, register_composite, register_rule


@register_rule(
    """
    __getitem__ select narrow index_select gather take take_along_dim masked_select embedding
    transpose t T mT H mH permute movedim moveaxis swapaxes swapdims squeeze unsqueeze expand
    broadcast_to repeat tile repeat_interleave flip fliplr flipud roll rot90 diagonal diag
    diag_embed tril triu unfold split split_with_sizes tensor_split chunk unbind
    hsplit vsplit dsplit unsafe_chunk unsafe_split diagflat linalg_diagonal sum_to_size
    atleast_1d atleast_2d atleast_3d deg2rad rad2deg grid_sampler
    contiguous clone detach data neg negative positive sum mean cumsum trace
    pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im
    avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_nearest_exact2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa max_unpool2d max_unpool3d nll_loss_nd
    _upsample_nearest_exact1d _upsample_nearest_exact3d
    _pack_padded_sequence view_as_real real imag conj
    fft_fft fft_ifft fft_rfft fft_irfft fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2
    fft_fftn fft_ifftn fft_rfftn fft_irfftn fft_fftshift fft_ifftshift stft
    """,
    supports_complex=True,
)
def propagate_linear_map(op: Op, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Propagate an operation that is linear in its first argument."""
    if not isinstance(x, Jet) or find_jets((args, kwargs)):
        return NotImplemented
    return zip_results(*(None if c is None else op(c, *args, **kwargs) for c in x))


@register_rule("view reshape flatten unflatten ravel view_as reshape_as", supports_complex=True)
def _propagate_reshape(op: Op, x: Operand, *args: Any, **kwargs: Any) -> Any:
    """Reshape each coefficient, with a copy if its strides differ from the value's."""
    x = lift_to_jet(x)
    value = op(x.value, *get_values(args), **get_values(kwargs))
    if value.dtype != x.value.dtype:  # `view(dtype)` reinterprets the bits
        return NotImplemented
    return propagate_linearly(lambda c: c.reshape(value.shape), x, value)


@register_rule("view_as_complex")
def _propagate_view_as_complex(op: Op, x: Jet) -> Jet:
    return apply_linear_map(lambda c: op(c.contiguous()), x)


@register_rule("expand_as", supports_complex=True)
def _propagate_expand_as(op: Op, x: Operand, other: Operand) -> Jet:
    return apply_linear_map(lambda c: op(c, lift_to_jet(other).value), x)


@register_rule(
    "to as_tensor type type_as float double half bfloat16 cpu cuda", supports_complex=True
)
def _propagate_convert(op: Op, x: Operand, *args: Any, **kwargs: Any) -> Any:
    """Convert a jet, but never to half precision."""
    value = op(lift_to_jet(x).value, *get_values(args), **get_values(kwargs))
    if not isinstance(x, Jet) or not is_continuous(value):
        return value
    if value.dtype in HALF_DTYPES:
        return apply_linear_map(lambda c: c.to(value.device, torch.float32, copy=True), x)
    return propagate_linearly(lambda c: c.to(value), x, value)


def _propagate_jointly_linear(
    op: Op, linear_args: Mapping[int, str], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Propagate an operation jointly linear in `linear_args`, a map from position to keywords."""

    def get_coefficient(x: Any, order: int) -> Any:
        if isinstance(x, Jet):
            return torch.zeros_like(x.value) if x[order] is None else x[order]
        if isinstance(x, (tuple, list)):
            return [get_coefficient(item, order) for item in x]
        return torch.zeros_like(x) if isinstance(x, Tensor) else x and 0

    def compute_order(order: int) -> Any:
        if all(jet[order] is None for jet in jets):
            return None
        return op(
            *(get_coefficient(x, order) if i in linear_args else x for i, x in enumerate(args)),
            **{key: get_coefficient(x, order) if key in names else x for key, x in kwargs.items()},
        )

    jets, names = find_jets((args, kwargs)), " ".join(linear_args.values()).split()
    others = [x for i, x in enumerate(args) if i not in linear_args]
    if "reduce" in kwargs or find_jets(others + [x for k, x in kwargs.items() if k not in names]):
        return NotImplemented
    return zip_results(
        op(*get_values(args), **get_values(kwargs)), compute_order(1), compute_order(2)
    )


def _register_jointly_linear(names: str, linear_args: Mapping[int, str]) -> None:
    @register_rule(names, supports_complex=True)
    def run_rule(op: Op, *args: Any, **kwargs: Any) -> Any:
        return _propagate_jointly_linear(op, linear_args, args, kwargs)


_register_jointly_linear(
    "cat concat concatenate stack hstack vstack dstack column_stack block_diag", {0: "tensors"}
)
_register_jointly_linear("copy fill complex", {0: "real", 1: "src other value imag"})
_register_jointly_linear("slice_scatter select_scatter diagonal_scatter", {0: "", 1: "src"})
_register_jointly_linear(
    "__setitem__ masked_fill masked_scatter index_put", {0: "", 2: "value source values"}
)
_register_jointly_linear(
    "scatter scatter_add index_add index_copy index_fill", {0: "", 3: "src source value"}
)
_register_jointly_linear("constant_pad_nd", {0: "", 2: "value"})
_register_jointly_linear("pad", {0: "", 3: "value"})
_register_jointly_linear("_pad_packed_sequence", {0: "", 3: "padding_value"})
_register_jointly_linear("pad_sequence", {0: "sequences", 2: "padding_value"})
_register_jointly_linear("diff", {0: "", 3: "prepend", 4: "append"})


@register_rule("where", supports_complex=True)
def _propagate_where(op: Op, *args: Any, **kwargs: Any) -> Any:
    # The method form is x.where(condition, y).
    is_method = bool(args) and lift_to_jet(args[0]).value.dtype != torch.bool
    return _propagate_jointly_linear(op, {0 if is_method else 1: "input", 2: "other"}, args, kwargs)


@register_rule("embedding_bag")
def _propagate_embedding_bag(
    op: Op, weight: Any, indices: Tensor, offsets: Tensor, *args: Any
) -> Any:
    max_mode = 2
    if args[1] == max_mode:
        return NotImplemented
    return propagate_linear_map(op, weight, indices, offsets, *args)


@register_rule("full_like new_full new new_tensor")
def _propagate_full(op: Op, prototype: Any, *args: Any, **kwargs: Any) -> Any:
    """Return a constant, unless the fill value depends on t."""
    return NotImplemented if find_jets((args, kwargs)) else op(prototype.value, *args, **kwargs)


@register_composite("broadcast_tensors")
def _decompose_broadcast_tensors(tensors: Any) -> tuple[Tensor, ...]:
    shape = np.broadcast_shapes(*(x.shape for x in tensors))
    return tuple(x if x.shape == shape else x.expand(shape) for x in tensors)
