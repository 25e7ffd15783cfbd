"""The study's two Fashion-MNIST models, and its way of printing a table."""

from collections.abc import Iterable, Sequence

from kenian_schemas.catalog import Choice, Settings

_MODELS: dict[str, tuple[str, Settings]] = {
    "MLP": ("fashion-mlp", {"width": 32, "depth": 1}),
    "ViT": ("fashion-vit", {"width": 16, "depth": 1, "heads": 2, "patch": 7}),
}
MODELS = tuple(_MODELS)
RATE = 0.01


def choose_workload(model: str, **recipe: int | float) -> Choice:
    name, settings = _MODELS[model]
    return Choice(name=name, settings={**settings, "batch_size": 64, **recipe})


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, cells)), "|")
    print(flush=True)
