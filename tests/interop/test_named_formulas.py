"""Formulas by name, and in a framework's own operations."""

import numpy as np
import pytest
import torch

from hotloop import kernels
from hotloop.interop import formulas
from hotloop.kernels import math as m
from hotloop.kernels import reference

EVALUATOR = formulas.Evaluator(
    torch, sigmoid=torch.sigmoid, normal_cdf=torch.special.ndtr, splat=lambda like, number: like.new_full((), number)
)


@pytest.mark.parametrize("name", kernels.ACTIVATIONS)
def test_named_activations_have_their_values_and_gradients_at_zero_too(name):
    x = np.array([-30, -2.5, -0.3, 0, 0.4, 3, 30])
    y = EVALUATOR.activated(name, tensor := torch.tensor(x, requires_grad=True))
    np.testing.assert_allclose(y.detach(), reference.activate(x, name), atol=1e-12)
    expected = reference.activate_backward(np.ones(7), x, name)
    np.testing.assert_allclose(torch.autograd.grad(y.sum(), tensor)[0], np.ravel(expected), atol=1e-12)


def test_a_name_keeps_its_formula_when_a_variable_that_it_reads_changes():
    scale = 2.0

    def formula(z, skip):
        return m.relu(z * scale + skip)

    first = formulas.name_of(formula, 1)
    scale = 3.0
    assert formulas.name_of(formula, 1) != first
    a, b, skip = np.array([[1.0, -1.0]]), np.eye(2), np.array([0.5, 0.5])
    fused = {"activation": formulas.named(first), "operands": (skip,)}
    np.testing.assert_array_equal(y := kernels.matmul(a, b, **fused), [[2.5, 0]])
    gradients = kernels.matmul_backward(np.ones((1, 2)), a, b, y=y, **fused)
    np.testing.assert_array_equal([gradients[0][0], gradients[3]], [[2, 0], [1, 0]])
    assert EVALUATOR.activated(first, torch.tensor(a), torch.tensor(skip)).tolist() == [[2.5, 0]]
