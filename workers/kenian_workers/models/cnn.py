"""A small convolutional classifier."""

from collections.abc import Sequence

from torch import Tensor, nn


class CNN(nn.Module):
    """Maps (batch, channels, rows, columns) to (batch, outputs).

    Each of `depth` stages is a 3×3 convolution of stride 2 and a GELU. The first has `width`
    channels and each later one twice as many. A hidden layer of `4 * width` units follows.
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        outputs: int,
        *,
        width: int = 16,
        depth: int = 2,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        channels, rows, columns = image_shape
        self.stages = nn.Sequential()
        for stage in range(depth):
            convolution = nn.Conv2d(channels, width << stage, 3, stride=2, padding=1)
            self.stages.extend([convolution, nn.GELU()])
            channels, rows, columns = width << stage, (rows + 1) // 2, (columns + 1) // 2
        self.hidden = nn.Linear(channels * rows * columns, 4 * width)
        self.gelu = nn.GELU()
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.head = nn.Linear(4 * width, outputs)

    def forward(self, images: Tensor) -> Tensor:
        features = self.gelu(self.hidden(self.stages(images).flatten(1)))
        outputs: Tensor = self.head(self.dropout(features))
        return outputs
