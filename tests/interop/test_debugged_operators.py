"""An operator whose kernel is in the debug mode."""

import jax
import numpy as np
import pytest
import torch

from hotloop.interop import jax as hj
from hotloop.interop import torch as ht
from hotloop.kernels.primitives import Item, Ptr, Read, kernel


@kernel(debug=True)
def double(item: Item, x: Read[Ptr], y: Ptr) -> None:
    print("item", item.number)
    y[item.number] = 2 * x[item.number]


def forward(x, y, extra=0):
    double.launch(x.size + extra, x, y)


def backward(dy, dx):
    double.launch(dy.size + 1, dy, dx)


def test_pytorch_raises_the_overruns_of_both_passes(capsys):
    doubled, x = ht.custom_op(forward, backward), torch.ones(2, requires_grad=True)
    for _ in range(2):
        y = doubled(x)
        assert y.tolist() == [2, 2]
        assert capsys.readouterr().out == "item 0\nitem 1\n"
    with pytest.raises(IndexError, match=r"item 2 of phase 0 reads x\[2\]"):
        doubled(x, 1)
    with pytest.raises(IndexError, match=r"item 2 of phase 0 reads x\[2\]"):
        y.sum().backward()


def test_jax_reports_an_overrun():
    doubled, x = hj.custom_op(forward), np.ones(2, np.float32)
    assert jax.jit(doubled)(x).tolist() == [2, 2]
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"item 2 of phase 0 reads x\[2\]"):
        jax.jit(lambda x: doubled(x, extra=1))(x).block_until_ready()
