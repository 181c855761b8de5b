"""Chains of convolutions, against the reference's convolutions in turn."""

import numpy as np
import pytest
from support import assert_close, normal

import hotloop
from hotloop import kernels
from hotloop.kernels import math as m
from hotloop.kernels import reference
from hotloop.kernels.ops import conv_chain as chains
from hotloop.kernels.ops.conv_chain import Stage


def normalised(z, scale, shift):
    return m.at_least(m.fma(z, scale, shift), 0)


def plus(z, skip):
    return z + skip


def in_turn(x, stages):
    for stage in stages:
        z = reference.conv(x, *stage[:2], **dict(zip(stage._fields[2:6], stage[2:6], strict=True)))
        if stage.activation is normalised:
            x = np.maximum(z * stage.operands[0] + stage.operands[1], 0)
        else:
            x = (
                z + stage.operands[0]
                if stage.activation is plus
                else reference.activate(z, stage.activation or "identity")
            )
    return x


def channels_last(rng, dtype, n, c, *sizes):
    return np.moveaxis(normal(rng, dtype, n, *sizes, c), -1, 1)


def random_stage(rng, dtype, shape, **options):
    w, bias = normal(rng, dtype, *shape) / float(np.prod(shape[1:])) ** 0.5, normal(rng, dtype, shape[0])
    activation, operands = [None, "relu6", "elu", normalised, plus][rng.integers(5)], ()
    if activation is normalised:
        operands = normal(rng, dtype, shape[0], 1, 1), normal(rng, dtype, shape[0], 1, 1)
    elif activation is plus:
        operands = (0.5,)
    return Stage(w, bias if rng.integers(3) else None, activation=activation, operands=operands, **options)


def random_block(rng, dtype, batch, sizes, inputs, channels, outputs, taps=(3, 3), stride=1, padding=1):
    """A depthwise convolution, with an expansion from `inputs` and a projection to `outputs` unless those are 0."""
    stages = [random_stage(rng, dtype, (channels, inputs, 1, 1))] if inputs else []
    stages += [random_stage(rng, dtype, (channels, 1, *taps), stride=stride, padding=padding, groups=channels)]
    stages += [random_stage(rng, dtype, (outputs, channels, 1, 1))] if outputs else []
    x = channels_last(rng, dtype, batch, inputs or channels, *sizes)
    if rng.integers(2):
        skip = channels_last(rng, dtype, *in_turn(x, stages).shape)
        stages[-1] = stages[-1]._replace(activation=plus, operands=(skip,))
    return x, stages


def check(x, stages, dtype):
    """The result is right, and has the same bits for any number of threads, with packed weights and in a second run."""
    y = chains.conv_chain(x, stages)
    assert_close(y, in_turn(x, stages), dtype)
    packed = [stage._replace(w=kernels.pack(stage.w)) for stage in stages]
    for count in 1, 2, 3, 16:
        hotloop.set_num_threads(count)
        for _ in range(2):
            assert np.array_equal(chains.conv_chain(x, packed, out=np.full_like(y, np.nan)), y)


@pytest.mark.cpu
@pytest.mark.parametrize("seed", range(40))
def test_random_blocks(seed, dtype):
    rng = np.random.default_rng(seed)
    taps, stride = [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (2, 1)][rng.integers(6)]
    taps, stride = (int(rng.choice([taps, taps, 1, 4])), taps), (int(rng.choice([stride, stride, 3])), stride)
    pads = np.array([rng.integers(0, count, 2) for count in taps])
    sizes = np.maximum(taps - pads.sum(1), 1) + rng.integers(0, 30, 2)
    inputs, outputs = [(3, 5), (24, 40), (0, 24), (16, 0)][rng.integers(4)]
    channels, batch = int(rng.choice([16, 48, 144])), rng.integers(1, 4)
    check(*random_block(rng, dtype, batch, sizes, inputs, channels, outputs, taps, stride, pads.tolist()), dtype)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("batch", "size", "inputs", "channels", "outputs"),
    [(1, 7, 600, 1040, 150), (9, 7, 8, 80, 70), (1, 56, 8, 48, 8), (1, 1, 8, 32, 8)],
    ids=["several k-tiles", "steps across images", "many bands", "one pixel"],
)
def test_shapes_that_cross_every_block_size(batch, size, inputs, channels, outputs, dtype):
    check(*random_block(np.random.default_rng(0), dtype, batch, (size, size), inputs, channels, outputs), dtype)


@pytest.mark.cpu
@pytest.mark.parametrize("outputs", [0, 8])
@pytest.mark.parametrize("part", [np.s_[:, 3:-2], np.s_[:, :, :, 2:], np.s_[:, ::-1], np.s_[::-1, :, ::-1, ::-1]])
def test_x_and_out_may_be_views(part, outputs, dtype):
    rng = np.random.default_rng(1)
    x, stages = random_block(rng, dtype, 2, (9, 10), 8, 32, outputs)
    expected = in_turn(x, stages)
    margins = np.subtract((9, 9, 9, 9), np.empty((9, 9, 9, 9))[part].shape)
    wide_x, wide_y = (channels_last(rng, dtype, *(array.shape + margins)) for array in (x, expected))
    wide_x[part], before = x, wide_y.copy()
    assert_close(chains.conv_chain(wide_x[part], stages, out=wide_y[part]), expected, dtype)
    wide_y[part] = before[part]
    assert np.array_equal(wide_y, before)


def test_chains_that_are_not_fused(dtype):
    rng = np.random.default_rng(0)
    x, stages = random_block(rng, dtype, 2, (9, 8), 5, 32, 5)
    gated = stages[0]._replace(activation=plus, operands=(normal(rng, dtype, 9, 8),))
    check(x, [gated, *stages[1:]], dtype)
    check(x, [stages[0], stages[1]._replace(dilation=2, padding=2), stages[2]], dtype)
    check(x, stages[:1], dtype)
    check(x, stages * 2, dtype)
    check(*random_block(rng, dtype, 2, (9, 8), 5, 21, 5), dtype)
    check(np.ascontiguousarray(x), stages, dtype)
    assert chains.conv_chain(np.ascontiguousarray(x), stages).flags.c_contiguous
    assert chains.conv_chain(x[:0], [stage._replace(activation=None, operands=()) for stage in stages]).shape == (
        0,
        5,
        9,
        8,
    )


def test_bad_chains_are_refused():
    x, stages = random_block(np.random.default_rng(0), np.float32, 1, (6, 6), 8, 16, 8)
    skip = np.zeros_like(x)
    with pytest.raises(ValueError, match="stages must have at least one entry"):
        chains.conv_chain(x, [])
    with pytest.raises(ValueError, match="x must have 8 channels"):
        chains.conv_chain(x, stages[:1] * 2)
    with pytest.raises(ValueError, match="out must not share memory with x"):
        chains.conv_chain(x, stages, out=x)
    with pytest.raises(ValueError, match=r"out must not share memory with stages\[2\].operands\[0\]"):
        chains.conv_chain(x, [*stages[:2], stages[2]._replace(activation=plus, operands=(skip,))], out=skip)
