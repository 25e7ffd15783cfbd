import pytest
import torch
from torch import nn

from kenian.curvature.operators.model import ModelOperator
from kenian.curvature.problem import Problem
from tests.library.curvature.components import SavedSwish, Wrapped
from tests.library.curvature.dense import compute_cross_entropy, compute_dense_matrix


def build_image_model(*layers):
    return nn.Sequential(nn.Unflatten(1, (2, 2)), *layers, nn.Flatten(2), nn.AdaptiveAvgPool1d(3))


def freeze_layer(layer, name):
    getattr(layer, name).requires_grad_(False)
    return layer


LAYERS = {
    "encoder": lambda: nn.TransformerEncoderLayer(3, 1, 2, 0.0, "gelu", batch_first=True),
    "in place": lambda: nn.Sequential(nn.Linear(3, 3), nn.ReLU(True), nn.Linear(3, 3, bias=False)),
    "frozen": lambda: nn.Sequential(
        freeze_layer(nn.Linear(3, 3), "weight"), nn.Tanh(), freeze_layer(nn.Linear(3, 3), "weight")
    ),
    "addmm": lambda: Wrapped(
        nn.Linear(3, 3), lambda m, x: torch.addmm(m.bias, m(x).view(-1, 3), m.weight).view(x.shape)
    ),
    "convolutions": lambda: build_image_model(
        nn.Conv2d(2, 2, (1, 3), padding="same", groups=2), nn.SiLU(), nn.Conv2d(2, 4, 2, 2, 1)
    ),
    "conv1d": lambda: nn.Sequential(nn.Conv1d(4, 2, 1), nn.Mish(), nn.Conv1d(2, 4, 2, 1, 1, 2)),
    "kernels larger than the input": lambda: build_image_model(
        nn.MaxPool2d((1, 2), 1),
        nn.Conv2d(2, 3, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(3, 4, (3, 2), (2, 1), 2, bias=False),
    ),
    "dilated kernel larger than the input": lambda: nn.Sequential(
        nn.Conv1d(4, 2, 5, padding=4, dilation=2), nn.Tanh(), nn.Conv1d(2, 4, 7, padding="same")
    ),
    "computed weight": lambda: Wrapped(
        nn.Linear(3, 3), lambda m, x: nn.functional.linear(m(x).tanh(), m.weight.sin())
    ),
    "batch norm": lambda: build_image_model(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.Sigmoid()),
    "stored statistics": lambda: build_image_model(
        nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4).eval(), nn.ReLU()
    ),
    "rms norm": lambda: nn.Sequential(nn.Linear(3, 3), nn.RMSNorm(3), nn.RMSNorm((4, 3), 0.1)),
    "group norm": lambda: build_image_model(nn.Conv2d(2, 4, 1), nn.GroupNorm(2, 4), nn.Softplus(2)),
}


def assert_products_match_dense(model, name, is_linearized):
    batches = [(torch.randn(n, 4, 3).double(), torch.randint(3, (n, 4))) for n in (3, 2)]
    batches[0][1][0, 1:] = -100
    with Problem(model.double(), compute_cross_entropy, batches) as problem:
        operator = ModelOperator(problem, name)
        vectors = torch.randn(2, operator.size).double()
        actual_products = operator.multiply(vectors).rows
    assert operator.route.is_linearized == is_linearized
    torch.testing.assert_close(
        actual_products, vectors @ compute_dense_matrix(name, model, batches), rtol=1e-5, atol=1e-6
    )


@pytest.fixture(autouse=True)
def linearize_at_any_size(monkeypatch):
    monkeypatch.setattr("kenian.curvature.operators.routes.MIN_LINEARIZED_WORK", 0)
    torch.manual_seed(0)


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("name", ["hessian", "ggn", "empirical_fisher"])
def test_linearized_layers_give_the_dense_matrix(layer, name):
    assert_products_match_dense(LAYERS[layer](), name, True)


def test_the_linearized_route_is_checked_too():
    assert_products_match_dense(
        Wrapped(nn.Linear(3, 3), lambda m, x: SavedSwish.apply(m(x))), "hessian", False
    )


def test_a_loss_with_a_gradient_penalty_is_not_linearized():
    def add_gradient_norm(layer, inputs):
        outputs = layer(inputs).tanh()
        (gradient,) = torch.autograd.grad(outputs.sum(), layer.weight, create_graph=True)
        return outputs + 1e-3 * gradient.square().sum(1)

    model = Wrapped(nn.Linear(3, 3), add_gradient_norm).double()
    batches = [(torch.randn(3, 4, 3).double(), torch.randint(3, (3, 4)))]
    with Problem(model, compute_cross_entropy, batches) as problem:
        assert ModelOperator(problem, "hessian").route.is_linearized is False
