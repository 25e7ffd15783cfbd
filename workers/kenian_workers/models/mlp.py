"""A multilayer perceptron."""

from torch import nn


class MLP(nn.Sequential):
    """`depth` hidden GELU layers, from (batch, features) to (batch, outputs).

    The k-th linear layer is named `linear{k}`, with or without dropout, so that saved weights
    load into either.
    """

    def __init__(
        self, features: int, outputs: int, *, width: int = 64, depth: int = 2, dropout: float = 0.0
    ) -> None:
        super().__init__()
        for layer in range(depth):
            self.add_module(f"linear{layer}", nn.Linear(features, width))
            self.add_module(f"gelu{layer}", nn.GELU())
            if dropout:
                self.add_module(f"dropout{layer}", nn.Dropout(dropout))
            features = width
        self.add_module(f"linear{depth}", nn.Linear(features, outputs))
