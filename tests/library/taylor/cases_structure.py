"""Contract cases for indexing, reshaping, joining and the other linear operations."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils import rnn

from tests.library.taylor.cases import register_calls, register_case

ROWS = torch.tensor([2, 0])
INDICES = torch.tensor([[0, 2], [1, 3], [3, 0]])
MASK = torch.arange(12).reshape(3, 4) % 3 == 1
SEQUENCE, IMAGE, VOLUME = (2, 4, 6), (2, 4, 4, 6), (1, 2, 4, 4, 4)


def assign_elements(x, index, value):
    x = x * 1
    x[index] = value
    return x


register_calls(
    torch, "t fliplr flipud diagonal diag diag_embed tril triu clone neg negative positive"
)
register_calls(torch, "sum mean trace ravel flatten unbind diff")
register_calls(torch, "transpose movedim moveaxis swapaxes swapdims", 0, 1)
register_calls(torch, "select roll", 1, 1)
register_calls(torch, "unsqueeze cumsum sum mean", 1)
register_calls(torch, "split tensor_split chunk repeat_interleave", 2, 1)
register_calls(torch, "permute flip", (1, 0))
register_calls(torch, "rot90")
register_calls(Tensor, "expand broadcast_to repeat tile", (2, 3, 4))
register_calls(Tensor, "view reshape", (2, 6))
register_calls(Tensor, "double cpu")
register_case("view", lambda x: (x.t().contiguous() + 0 * x.t().detach()).view(-1))
register_case("T", lambda x: x.T)
register_case("mT", lambda x: x.mT)
register_case("H", lambda x: x.H)
register_case("mH", lambda x: x.mH)
register_case("squeeze", lambda x: x.squeeze(), (3, 1, 2))
register_case("unflatten", lambda x: x.unflatten(1, (2, 2)))
register_case("contiguous", lambda x: x.t().contiguous())
register_case("detach", lambda x: x * x.detach().sign())
register_case("data", lambda x: x * x.data.sign(), supports_vmap=False)
register_case("narrow", lambda x: x.narrow(1, 1, 2))
register_case("unfold", lambda x: x.unfold(1, 2, 1))
register_case("split_with_sizes", lambda x: x.split([1, 3], dim=1))
register_case("__getitem__", lambda x: x[1:, None, ::2])
register_case("__getitem__", lambda x: x[ROWS, ROWS])
register_case("__getitem__", lambda x: x[x > 0], supports_vmap=False)
register_case("index_select", lambda x: x.index_select(0, ROWS))
register_case("gather", lambda x: torch.gather(input=x, dim=1, index=INDICES))
register_case("take", lambda x: x.take(INDICES), supports_vmap=False)
register_case("take_along_dim", lambda x: x.take_along_dim(INDICES, 1))
register_case("masked_select", lambda x: x.masked_select(MASK), supports_vmap=False)
register_case("embedding", lambda w: F.embedding(INDICES, w), (4, 3))
register_case(
    "embedding", lambda w: F.embedding(INDICES, w, padding_idx=0, scale_grad_by_freq=True), (4, 3)
)
register_case("embedding_bag", lambda w: F.embedding_bag(INDICES, w), (4, 3), supports_vmap=False)
register_case("view_as", lambda x, y: x.view_as(y) * y, (3, 4), (6, 2))
register_case("reshape_as", lambda x, y: x.t().reshape_as(y) * y, (3, 4), (6, 2))
register_case("expand_as", lambda x, y: x.expand_as(y) * y, (4,), (3, 4))
register_case("broadcast_tensors", lambda x, y: torch.broadcast_tensors(x, y), (3, 1), (4,))
register_case("to", lambda x: x.to(torch.long) * x.to("cpu", torch.float64, copy=True))
register_case("type", lambda x: x.type(torch.float64))
register_case("type_as", lambda x, y: x.type_as(y) * y)
register_case("full_like", lambda x: x * torch.full_like(x, 2))
register_case("new_full", lambda x: x * x.new_full((4,), 2))
register_case("new_tensor", lambda x: x * x.new_tensor([2.0]), supports_vmap=False)
register_case("as_tensor", lambda x: torch.as_tensor(x, dtype=torch.complex128).real)
register_case("new", lambda x: x * x.new([2.0]), supports_vmap=False)

for _join in (torch.cat, torch.concat, torch.concatenate, torch.stack, torch.hstack, torch.vstack):
    register_case(
        _join.__name__, lambda x, y, join=_join: join((x, torch.ones(3, 4), y)), (3, 4), (3, 4)
    )
register_case("cat", lambda x, y: torch.cat(tensors=[x, y], dim=1))
register_case("diff", lambda x, y: x.diff(prepend=y, append=torch.ones(3, 1)))
register_case("where", lambda x, y: torch.where(MASK, x, y), (3, 4), (4,))
register_case("where", lambda x: torch.where(MASK, 2.0, x) * x.where(MASK, 3.0))
register_case("where", lambda x, y: torch.where(condition=MASK, input=x, other=y))
register_case("copy", lambda x, y: (x * 1).copy_(y) * x, (3, 4), (4,))
register_case(
    "fill", lambda x, y: (x * 1).fill_(y) * (x * 1).fill_(2) * x, (3, 4), (), supports_vmap=False
)
register_case("zero", lambda x: (x * 1).zero_() + x)
register_case("masked_fill", lambda x: x.masked_fill(MASK, 2.0))
register_case(
    "masked_fill", lambda x, y: x.masked_fill(MASK, value=y), (3, 4), (), supports_vmap=False
)
register_case("masked_scatter", lambda x, y: x.masked_scatter(MASK, y), supports_vmap=False)
register_case("__setitem__", lambda x, y: assign_elements(x, ROWS, y), (3, 4), (4,))
register_case("__setitem__", lambda x: assign_elements(x, MASK, 2.0))
register_case("index_put", lambda x, y: x.index_put((ROWS,), y, accumulate=True), (3, 4), (4,))
register_case(
    "scatter", lambda x, y: x.scatter(1, INDICES, y) * x.scatter(1, INDICES, 2.0), (3, 4), (3, 2)
)
register_case("scatter_add", lambda x, y: x.scatter_add(1, INDICES, src=y), (3, 4), (3, 2))
register_case("index_add", lambda x, y: x.index_add(0, ROWS, y, alpha=2), (3, 4), (2, 4))
register_case("index_copy", lambda x, y: x.index_copy(0, ROWS, y), (3, 4), (2, 4))
register_case("index_fill", lambda x: x.index_fill(0, ROWS, 2.0))
register_case("slice_scatter", lambda x, y: x.slice_scatter(y, 0, 1), (3, 4), (2, 4))
register_case("select_scatter", lambda x, y: x.select_scatter(y, 0, 1), (3, 4), (4,))
register_case("diagonal_scatter", lambda x, y: x.diagonal_scatter(y), (3, 4), (3,))
register_case("constant_pad_nd", lambda x: torch.constant_pad_nd(x, (1, 2), 3.0))
register_case("pad", lambda x: F.pad(x, (1, 2), value=3.0))
for _mode in ("reflect", "replicate", "circular"):
    register_calls(F, "pad", (1, 2), _mode, shapes=[SEQUENCE])
register_case(
    "pad_sequence",
    lambda x, y: rnn.pad_sequence([x, y], padding_value=2.0),
    (3, 2),
    (1, 2),
    supports_vmap=False,
)
for _name in ("_pack_padded_sequence", "_pad_packed_sequence"):
    register_case(
        _name,
        lambda x: rnn.pad_packed_sequence(rnn.pack_padded_sequence(x, [3, 2, 2, 1]), False, 2.0),
        supports_vmap=False,
    )

register_calls(
    F, "avg_pool1d adaptive_avg_pool1d max_pool1d adaptive_max_pool1d", 2, shapes=[SEQUENCE]
)
register_calls(
    F, "avg_pool2d adaptive_avg_pool2d max_pool2d adaptive_max_pool2d", 2, shapes=[IMAGE]
)
register_calls(
    F, "avg_pool3d adaptive_avg_pool3d max_pool3d adaptive_max_pool3d", 2, shapes=[VOLUME]
)
for _ndim, _shape in enumerate([SEQUENCE, IMAGE, VOLUME], start=1):
    _names = f"max_pool{_ndim}d_with_indices adaptive_max_pool{_ndim}d_with_indices"
    register_calls(F, _names, 2, shapes=[_shape], return_indices=True)
    register_calls(
        F, "interpolate", shapes=[_shape], scale_factor=2, rule=f"upsample_nearest{_ndim}d"
    )
register_case("max_pool2d", lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), (2, 5, 5))
register_case(
    "max_unpool2d", lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), IMAGE
)
register_calls(F, "pixel_shuffle pixel_unshuffle channel_shuffle", 2, shapes=[IMAGE])
register_case("im2col", lambda x: F.unfold(x, 2), IMAGE)
register_case("col2im", lambda x: F.fold(x, (3, 4), 2), SEQUENCE)
for _rule, _mode, _shape in [
    ("upsample_linear1d", "linear", SEQUENCE),
    ("upsample_bilinear2d", "bilinear", IMAGE),
    ("upsample_bicubic2d", "bicubic", IMAGE),
    ("upsample_trilinear3d", "trilinear", VOLUME),
    ("_upsample_nearest_exact1d", "nearest-exact", SEQUENCE),
    ("_upsample_nearest_exact3d", "nearest-exact", VOLUME),
    ("_upsample_nearest_exact2d", "nearest-exact", IMAGE),
    ("_upsample_bilinear2d_aa", "bilinear", IMAGE),
    ("_upsample_bicubic2d_aa", "bicubic", IMAGE),
]:
    _antialias = _rule.endswith("_aa")
    register_calls(
        F, "interpolate", 3, shapes=[_shape], mode=_mode, antialias=_antialias, rule=_rule
    )

register_calls(torch.fft, "fft rfft irfft fft2 ifft2 rfft2 irfft2", prefix="fft_")
register_case("fft_ifft", lambda x: torch.fft.ifft(x), supports_vmap=False)
register_calls(torch.fft, "fftn ifftn rfftn irfftn", prefix="fft_")
register_case("complex", lambda x, y: torch.complex(x, y) * torch.complex(y, x))
register_case("real", lambda x: torch.fft.fft(x).real)
register_case("imag", lambda x: torch.fft.fft(x).imag)
register_case("conj", lambda x: torch.fft.fft(x).conj() * torch.fft.fft(x))
for _name in ("view_as_complex", "view_as_real"):
    register_case(_name, lambda x: torch.view_as_real(torch.view_as_complex(x) * (1 + 2j)), (3, 2))

register_calls(torch, "hsplit vsplit dsplit unsafe_chunk unsafe_split", 2, shapes=[SEQUENCE])
register_calls(torch, "diagflat atleast_1d atleast_2d atleast_3d deg2rad rad2deg", shapes=[(3,)])
register_calls(torch.linalg, "diagonal", prefix="linalg_")
register_calls(torch.fft, "fftshift ifftshift", prefix="fft_")
register_calls(Tensor, "sum_to_size", 1, 4)
register_case("dstack", lambda x, y: torch.dstack([x, y]))
register_case("column_stack", lambda x, y: torch.column_stack([x, y]))
register_case("block_diag", lambda x, y: torch.block_diag(x, y), supports_vmap=False)
register_case(
    "stft",
    lambda x: x.stft(4, window=torch.ones(4), return_complex=True),
    (8,),
    supports_vmap=False,
)
GRID = torch.linspace(-1, 1, 16).reshape(2, 2, 2, 2).double()
register_case("grid_sampler", lambda x: F.grid_sample(x, GRID, align_corners=False), IMAGE)
register_case(
    "max_unpool3d", lambda x: F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), 2), VOLUME
)
for _ndim, _shape in [(2, IMAGE), (3, VOLUME)]:
    for _name in (f"fractional_max_pool{_ndim}d", f"fractional_max_pool{_ndim}d_with_indices"):
        _pool = partial(getattr(F, _name), kernel_size=2, output_size=2)
        register_case(_name, _pool, _shape, supports_vmap=False)
