"""Image classification on Fashion-MNIST and CIFAR-100."""

from typing import Annotated

from kenian_workers.data import cifar
from kenian_workers.data.augmentation import crop_and_flip
from kenian_workers.data.fashion import load_fashion
from kenian_workers.models import CNN, ViT
from kenian_workers.plugins.registry import register_workload
from kenian_workers.plugins.settings import Bounds
from kenian_workers.plugins.workload import Workload
from kenian_workers.workloads.objectives import make_image_workload, make_mlp_workload
from kenian_workers.workloads.sizes import Depth, Dropout, Heads, Patch, SizedModel, Stages, Width

FASHION_SHAPE = (1, 28, 28)
FASHION_TRAIN_SIZE = 58_000
FashionSize = Annotated[int, Bounds(at_least=10, at_most=FASHION_TRAIN_SIZE)]


@register_workload("fashion-mlp", rates=[1e-3, 3e-3, 1e-2, 3e-2], steps=2000, batch_size=128)
def build_fashion_mlp(
    width: Width = 64,
    depth: Depth = 2,
    dropout: Dropout = 0.0,
    train_size: FashionSize = FASHION_TRAIN_SIZE,
) -> Workload:
    """Fashion-MNIST with a GELU MLP."""
    return make_mlp_workload(load_fashion(train_size), width=width, depth=depth, dropout=dropout)


@register_workload(
    "fashion-cnn", rates=[1e-3, 3e-3, 1e-2, 3e-2], steps=2000, batch_size=64, evaluations=10
)
def build_fashion_cnn(
    width: Width = 16,
    depth: Stages = 2,
    dropout: Dropout = 0.0,
    train_size: FashionSize = FASHION_TRAIN_SIZE,
) -> Workload:
    """Fashion-MNIST with a small convolutional network."""
    model = SizedModel(CNN, FASHION_SHAPE, 10, width=width, depth=depth, dropout=dropout)
    return make_image_workload(model, load_fashion(train_size))


@register_workload("fashion-vit", rates=[1e-3, 3e-3, 1e-2], steps=500, batch_size=64, evaluations=5)
def build_fashion_vit(
    width: Width = 64,
    depth: Depth = 2,
    heads: Heads = 4,
    patch: Patch = 4,
    dropout: Dropout = 0.0,
    train_size: FashionSize = FASHION_TRAIN_SIZE,
) -> Workload:
    """Fashion-MNIST with a small vision transformer."""
    model = SizedModel(
        ViT, FASHION_SHAPE, 10, patch=patch, width=width, depth=depth, heads=heads, dropout=dropout
    )
    return make_image_workload(model, load_fashion(train_size))


@register_workload(
    "cifar100-vit",
    rates=[3e-5, 1e-4, 3e-4],
    optimizer_defaults={"weight_decay": 0.05},
    steps=40_000,
    batch_size=128,
    warmup=500 / 40_000,
    probe_fraction=32 / 128,
    evaluations=80,
)
def build_cifar100_vit(
    width: Width = 512,
    depth: Depth = 12,
    heads: Heads = 8,
    patch: Patch = 4,
    dropout: Dropout = 0.0,
    augment: bool = True,
) -> Workload:
    """CIFAR-100 with the 37.9M-parameter vision transformer of Kenian's published runs."""
    model = SizedModel(
        ViT,
        cifar.SHAPE,
        cifar.CLASSES,
        patch=patch,
        width=width,
        depth=depth,
        heads=heads,
        dropout=dropout,
    )
    return make_image_workload(
        model, cifar.load_cifar100(), augment=crop_and_flip if augment else None
    )
