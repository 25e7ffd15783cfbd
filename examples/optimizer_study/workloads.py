"""A plug-in of image tasks where flat minima should pay, small enough for thousands of trials."""

import copy
from functools import cache, partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kenian_workers import Split, SplitSeed, Workload, register_workload
from kenian_workers.data.bundled import load_digits
from kenian_workers.data.fashion import load_fashion
from kenian_workers.models import CNN, ViT

HELD_OUT = {
    "fashion": (500, 2000),
    "garments": (500, 2000),
    "photos": (400, 900),
    "digits": (400, 700),
}
PATCH = 16


@cache
def load_images(source: str) -> Split:
    """Standardized images, and labels from 0. Garments are the last five classes of fashion."""
    if source == "photos":
        pixels, labels = load_photo_patches()
    elif source == "digits":
        pixels, labels = load_digits().stored
    else:
        pixels, labels = load_fashion().stored.take(slice(30_000))
        pixels = F.avg_pool2d(F.pad(pixels.float(), (2, 2, 2, 2)), 2)
        if source != "fashion":
            selected = (labels >= 5) == (source == "garments")
            pixels, labels = pixels[selected], labels[selected] % 5
    pixels = pixels.float()
    return Split((pixels - pixels.mean()) / pixels.std(), labels)


def load_photo_patches() -> tuple[Tensor, Tensor]:
    """Disjoint patches of scikit-learn's two photographs. The class is the photograph's quarter."""
    from sklearn.datasets import load_sample_images

    photos = torch.from_numpy(np.stack(load_sample_images().images))
    patches = photos.unfold(1, PATCH, PATCH).unfold(2, PATCH, PATCH)
    photo, row, column = torch.meshgrid(*map(torch.arange, patches.shape[:3]), indexing="ij")
    quarter = 4 * photo + 2 * (2 * row // patches.shape[1]) + 2 * column // patches.shape[2]
    return patches.flatten(0, 2), quarter.flatten()


@cache
def pretrain_cnn() -> CNN:
    """A CNN that has learnt the other five classes of fashion."""
    pixels, labels = load_images("other garments")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = CNN(pixels.shape[1:], 5)
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        for rows in torch.randint(len(labels), (600, 64)):
            optimizer.zero_grad()
            F.cross_entropy(model(pixels[rows]), labels[rows]).backward()
            optimizer.step()
    return model


def replace_head(model: CNN) -> nn.Module:
    model = copy.deepcopy(model)
    model.head.reset_parameters()
    model.zero_grad()
    return model


@register_workload("small-images", rates=[4e-3, 1.6e-2], steps=200, batch_size=32, evaluations=4)
def build_small_images(
    source: Literal["fashion", "garments", "photos", "digits"] = "fashion",
    model: Literal["cnn", "vit", "pretrained"] = "cnn",
    train_size: int = 400,
    label_noise: float = 0.0,
    seed: SplitSeed = 0,
) -> Workload:
    """Few images for many passes. `label_noise` is the share of training labels drawn at random."""
    stored, random = load_images(source), torch.Generator().manual_seed(seed)
    sizes = [train_size, *HELD_OUT[source]]
    rows = torch.randperm(stored.size, generator=random)[: sum(sizes)].split(sizes)
    train, validation, test = map(stored.take, rows)
    shape, classes = stored.inputs.shape[1:], int(stored.targets.max()) + 1
    noisy = round(label_noise * train_size)
    train.targets[:noisy] = torch.randint(classes, (noisy,), generator=random)
    if model == "pretrained":
        build = partial(replace_head, pretrain_cnn())
    elif model == "vit":
        build = partial(ViT, shape, classes, patch=shape[-1] // 4, width=32, depth=1, heads=2)
    else:
        build = partial(CNN, shape, classes)
    return Workload(
        build_model=build,
        loss_fn=F.cross_entropy,
        train=train,
        validation=validation,
        test=test,
        classification=True,
    )
