"""Seeded random graphs agree with eager PyTorch in values, gradients, strides and aliasing, under guard pages."""

import pytest
import torch
from compiled_graphs import assert_agrees, lowered  # noqa: F401
from random_graphs import LACKING, RandomFunction


class WithWeights(torch.nn.Module):
    """A function whose arguments after the first are parameters."""

    def __init__(self, function, weights):
        super().__init__()
        self.function, self.weights = function, torch.nn.ParameterList(weights)

    def forward(self, x):
        return self.function(x, *self.weights)


@pytest.mark.parametrize("seed", range(18))
def test_a_random_graph(seed, lowered):  # noqa: F811
    made, mode = RandomFunction(seed, arithmetic=2), ("training", "inference", "freezing")[seed % 3]
    print(mode, made.source)
    x, *weights = made.inputs
    with torch.set_grad_enabled(mode == "training"):
        model, x = WithWeights(made.function, weights), x.requires_grad_(mode == "training")
        assert_agrees(model, x, options={"freezing": mode == "freezing"})
    assert lowered
    assert lowered.left_to_pytorch() <= LACKING
