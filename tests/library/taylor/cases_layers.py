"""Contract cases for products, normalization, attention, dropout, recurrence and losses."""

from functools import partial

import torch
from torch import linalg, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

from tests.library.taylor.cases import map_to_unit_interval, register_calls, register_case

for _shapes in [
    [(3, 4), (4, 2)],
    [(2, 3, 4), (4, 2)],
    [(3, 4), (2, 4, 2)],
    [(2, 1, 3, 4), (3, 4, 2)],
    [(4,), (4, 2)],
    [(2, 3, 4), (4,)],
]:
    register_calls(torch, "matmul", shapes=_shapes)
register_calls(linalg, "matmul cross vecdot", shapes=[(3, 3), (3, 3)], prefix="linalg_")
register_calls(torch, "mm inner kron tensordot", shapes=[(3, 3), (3, 3)])
register_calls(torch, "cross", shapes=[(2, 3), (2, 3)], dim=1)
register_calls(torch, "dot vdot outer", shapes=[(3,), (3,)])
register_calls(torch, "mv", shapes=[(3, 4), (4,)])
register_calls(torch, "bmm", shapes=[(2, 3, 4), (2, 4, 2)])
register_calls(torch, "addmm", shapes=[(2,), (3, 4), (4, 2)])
register_calls(torch, "addmm", shapes=[(3, 1), (3, 4), (4, 2)])
register_calls(torch, "addmm", shapes=[(3, 2), (3, 4), (4, 2)], beta=0.5, alpha=2)
register_calls(torch, "baddbmm", shapes=[(2,), (2, 3, 4), (2, 4, 2)], beta=0.5)
register_calls(torch, "addmv", shapes=[(3,), (3, 4), (4,)], alpha=0.5)
register_case(
    "mm", lambda x: torch.mm(torch.eye(3).flip(0).double().to_sparse(), x), supports_vmap=False
)
register_case("einsum", lambda x, y, z: torch.einsum("ij,kj,kl->il", x, y, z) / 4)
register_case("einsum", lambda x: torch.einsum("ij,ij->i", [x, x]))
register_calls(F, "linear", shapes=[(2, 3, 4), (2, 4), (2,)])
register_calls(F, "linear", shapes=[(4,), (2, 4)])
register_calls(F, "linear", shapes=[(3, 4), (4,)])
register_calls(F, "bilinear", shapes=[(2, 3), (2, 4), (2, 3, 4), (2,)])
for _ndim in (1, 2, 3):
    _shapes = [(2, 2, *[3] * _ndim), (2, 2, *[2] * _ndim), (2,)]
    register_calls(F, f"conv{_ndim}d conv_transpose{_ndim}d", shapes=_shapes, stride=2, padding=1)
register_calls(F, "conv2d", shapes=[(4, 5, 5), (2, 2, 3, 3)], padding="same", dilation=2, groups=2)

MEAN, VARIANCE = torch.tensor([0.5, -1.0, 0.0]).double(), torch.tensor([0.5, 1.0, 2.0]).double()
NORM_SHAPES = (4, 3, 5), (3,), (3,)
register_case("layer_norm", lambda x, w, b: F.layer_norm(x, (4,), w, b), (2, 3, 4), (4,), (4,))
register_case(
    "layer_norm", lambda x, b: F.layer_norm(x, (3, 4), bias=b, eps=0.1), (2, 3, 4), (3, 4)
)
register_case("layer_norm", lambda x: F.layer_norm(x.t(), [3]).relu_())
register_case("rms_norm", lambda x, w: F.rms_norm(x, (4,), w), (2, 3, 4), (4,))
register_case("group_norm", lambda x, w, b: F.group_norm(x, 2, w, b), (2, 4, 3, 2), (4,), (4,))
register_case("group_norm", lambda x: F.group_norm(x, 1))
register_case(
    "batch_norm", lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), *NORM_SHAPES
)
register_case("batch_norm", lambda x: F.batch_norm(x, None, None, training=True), (5, 3))
register_case("batch_norm", lambda x, w, b: F.batch_norm(x, MEAN, VARIANCE, w, b), *NORM_SHAPES)
register_case("instance_norm", lambda x, w, b: F.instance_norm(x, None, None, w, b), *NORM_SHAPES)
register_case(
    "instance_norm", lambda x: F.instance_norm(x, MEAN, VARIANCE, None, None, False), (2, 3, 4)
)
register_calls(torch, "_weight_norm", 0, shapes=[(3, 4), (3, 1)])
register_calls(torch, "_weight_norm", -1, shapes=[(3, 4), ()])

register_attention = partial(register_calls, F, "scaled_dot_product_attention")
QKV_SHAPES = [(2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 3)]
register_attention(shapes=QKV_SHAPES)
register_attention(shapes=QKV_SHAPES, is_causal=True, scale=0.3)
register_attention(shapes=[*QKV_SHAPES, (2, 1, 3, 5)])
register_attention(shapes=QKV_SHAPES, attn_mask=torch.ones(3, 5).tril(-1).bool())  # masks row 0
register_attention(shapes=[(2, 4, 3, 4), *QKV_SHAPES[1:]], enable_gqa=True)
register_attention(shapes=[(3, 4), (5, 4), (5, 2)])
register_attention(shapes=[(2, 2, 3, 4), (1, 1, 5, 4), (1, 1, 5, 3)])
register_case(
    "scaled_dot_product_attention",
    lambda *xs: F.scaled_dot_product_attention(*xs, dropout_p=0.3),
    *QKV_SHAPES,
    supports_vmap=False,
)
for _rule, _dropout in {
    "dropout": F.dropout,
    "feature_dropout": F.dropout1d,
    "alpha_dropout": F.alpha_dropout,
    "feature_alpha_dropout": F.feature_alpha_dropout,
}.items():
    register_case(_rule, partial(_dropout, p=0.4, training=True), (2, 4, 3), supports_vmap=False)
register_case("dropout", lambda x: F.dropout(x, training=False))
register_case("dropout", lambda x: F.dropout(x * 1, inplace=True), supports_vmap=False)
register_case("rrelu", lambda x: F.rrelu(x, training=True), supports_vmap=False)


def register_recurrent(rule, module, shape, prepare=lambda x: x):
    names, weights = zip(*module.double().named_parameters(), strict=True)

    def run_module(x, *weights):
        scaled = {name: weight / 2 for name, weight in zip(names, weights, strict=True)}
        return torch.func.functional_call(module, scaled, (prepare(x),))

    register_case(
        rule, run_module, shape, *(weight.shape for weight in weights), supports_vmap=False
    )


register_recurrent("lstm", nn.LSTM(2, 3, batch_first=True, proj_size=2), (2, 3, 2))
register_recurrent("lstm", nn.LSTM(2, 2, 2, bias=False, dropout=0.3), (3, 2, 2))
register_recurrent(
    "gru", nn.GRU(2, 2, bidirectional=True), (3, 3, 2), lambda x: pack_padded_sequence(x, [3, 2, 1])
)
register_recurrent("rnn_tanh", nn.RNN(2, 2, 2, bias=False, bidirectional=True), (3, 2))
register_recurrent("rnn_relu", nn.RNN(2, 3, nonlinearity="relu"), (3, 2, 2))
register_recurrent("lstm_cell", nn.LSTMCell(2, 3), (2, 2))
register_recurrent("gru_cell", nn.GRUCell(2, 3), (2, 2))
register_recurrent("rnn_tanh_cell", nn.RNNCell(2, 3, bias=False), (2, 2))
register_recurrent("rnn_relu_cell", nn.RNNCell(2, 3, nonlinearity="relu"), (2, 2))

LABELS, SIGNS = torch.tensor([2, -100, 0]), torch.tensor([1.0, -1.0, 1.0]).double()
WEIGHTS = torch.tensor([0.5, 1.0, 2.0, 3.0]).double()
PAIR_SHAPES = [(3, 4), (3, 4)]
for _reduction in ("mean", "sum", "none"):
    register_loss = partial(register_calls, F, reduction=_reduction)
    register_loss("cross_entropy", LABELS, rule="cross_entropy_loss")
    register_loss("cross_entropy", LABELS, WEIGHTS, label_smoothing=0.2, rule="cross_entropy_loss")
    register_loss("nll_loss", LABELS, WEIGHTS, rule="nll_loss_nd")
    register_loss("mse_loss l1_loss smooth_l1_loss huber_loss", shapes=PAIR_SHAPES)
register_cross_entropy = partial(register_calls, F, "cross_entropy", rule="cross_entropy_loss")
register_cross_entropy(LABELS.expand(2, 3), shapes=[(2, 4, 3)], label_smoothing=0.1)
register_calls(F, "cross_entropy", LABELS, WEIGHTS, rule="log_likelihood")
register_cross_entropy(LABELS[0], shapes=[(4,)])
register_cross_entropy(
    WEIGHTS, shapes=PAIR_SHAPES, domain=map_to_unit_interval, label_smoothing=0.1
)
register_calls(F, "smooth_l1_loss", shapes=PAIR_SHAPES, beta=0.4)
register_calls(F, "binary_cross_entropy", WEIGHTS, shapes=PAIR_SHAPES, domain=map_to_unit_interval)
register_calls(F, "binary_cross_entropy", SIGNS.relu(), shapes=[(3,)], domain=map_to_unit_interval)
register_calls(
    F, "binary_cross_entropy_with_logits", WEIGHTS, shapes=PAIR_SHAPES, pos_weight=WEIGHTS
)
register_calls(F, "soft_margin_loss hinge_embedding_loss", SIGNS, shapes=[(3,)])
register_calls(F, "kl_div", shapes=PAIR_SHAPES, domain=map_to_unit_interval, reduction="batchmean")
register_calls(F, "kl_div", shapes=PAIR_SHAPES, log_target=True, reduction="sum")
register_calls(F, "poisson_nll_loss", shapes=PAIR_SHAPES)
register_calls(F, "margin_ranking_loss", SIGNS, shapes=[(3,), (3,)], margin=2)
register_calls(F, "cosine_embedding_loss", SIGNS, shapes=PAIR_SHAPES)
register_calls(F, "triplet_margin_loss", shapes=[(3, 4)] * 3, swap=True)
register_calls(F, "multi_margin_loss", LABELS.relu(), 2, weight=WEIGHTS)
