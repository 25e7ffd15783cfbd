"""The models, data and training runs of `sharpness.py`."""

from argparse import Namespace
from collections import OrderedDict
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from kenian_workers.models import GPT, ViT

# The transformers' width, depth and heads; the GPT's context; the image's side.
SIZES = {"tiny": (32, 1, 2, 8, 8), "small": (64, 2, 4, 16, 16), "large": (256, 6, 4, 64, 32)}
TRAINING_BATCH_SIZE = 64


class CrossEntropy(nn.Module):
    reduction = "mean"  # curvlinops reads it

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(logits.flatten(0, -2), targets.flatten())


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, channels: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, channels, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(channels, channels, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels)
        projection = nn.Conv2d(in_channels, channels, 1, stride, bias=False)
        self.downsample = nn.Sequential(*(projection, nn.BatchNorm2d(channels)) * (stride > 1))

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.bn1(self.conv1(inputs)).relu()
        return (self.bn2(self.conv2(hidden)) + self.downsample(inputs)).relu()


def build_resnet18(weights: dict[str, Tensor]) -> nn.Module:
    layers: dict[str, nn.Module] = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False)}
    layers |= {"bn1": nn.BatchNorm2d(64), "relu": nn.ReLU(), "maxpool": nn.MaxPool2d(3, 2, 1)}
    for stage, channels in enumerate((64, 128, 256, 512), 1):
        first = ResidualBlock(max(64, channels // 2), channels, 1 if stage == 1 else 2)
        layers[f"layer{stage}"] = nn.Sequential(first, ResidualBlock(channels, channels, 1))
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    model = nn.Sequential(OrderedDict(layers))
    model.load_state_dict(weights)
    return model


def load_inputs(text: Path, cache: Path) -> dict[str, Any]:
    """Return scikit-learn's digits, the text and ResNet-18's weights. `cache` stores them."""
    if not cache.exists():
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file
        from sklearn.datasets import load_digits

        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        images, labels = map(torch.tensor, load_digits(return_X_y=True))
        torch.save({"weights": weights, "images": images.float(), "labels": labels}, cache)
    return torch.load(cache) | {"text": torch.tensor(list(text.read_bytes()[:500_000]))}


def train_checkpoints(
    name: str, inputs: dict[str, Any], options: Namespace
) -> tuple[nn.Module, tuple[Tensor, Tensor], list[dict[str, Tensor]]]:
    """Return a model in evaluation mode, the samples to measure on, and its states along a run."""
    torch.manual_seed(0)
    width, depth, heads, context, side = SIZES[options.size]
    model: nn.Module
    if name == "GPT":
        model = GPT(256, context=context, width=width, depth=depth, heads=heads)
        windows = inputs["text"].unfold(0, context + 1, context)
        features, targets = windows[:, :-1].contiguous(), windows[:, 1:].contiguous()
    else:
        side = side if name == "ViT" else 32
        images = functional.interpolate(inputs["images"].view(-1, 1, 8, 8), side, mode="bilinear")
        features = ((images - images.mean()) / images.std()).repeat(1, 3, 1, 1)
        targets = inputs["labels"]
        if name == "ViT":
            model = ViT((3, side, side), 10, width=width, depth=depth, heads=heads)
        else:
            model = build_resnet18(inputs["weights"])
    model, features, targets = (item.to(options.device) for item in (model, features, targets))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4 if name == "ResNet-18" else 3e-4)
    checkpoints = []
    for _ in range(options.points):
        for _ in range(options.interval):
            rows = torch.randint(len(features), (TRAINING_BATCH_SIZE,))
            CrossEntropy()(model(features[rows]), targets[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
        checkpoints.append(deepcopy(model.state_dict()))
    rows = torch.randperm(len(features))[: options.samples]
    return model.eval(), (features[rows], targets[rows]), checkpoints
