import sys

import pytest
import torch

from kenian import estimate_trace

SOURCE = """
class Model(torch.nn.Linear):
    def forward(self, x: OnlyForCheckers, labels: OnlyForCheckers) -> OnlyForCheckers:
        return (super().forward(x) - labels).square().mean()
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are not deferred")
def test_a_model_may_be_annotated_with_types_that_it_never_imports():
    namespace = {"torch": torch}
    exec(SOURCE, namespace)
    batch = {"x": torch.tensor([[1.0], [3.0]]), "labels": torch.zeros(2, 1)}
    model = namespace["Model"](1, 1, bias=False)
    assert estimate_trace(model, None, [batch]).value == pytest.approx(10)
