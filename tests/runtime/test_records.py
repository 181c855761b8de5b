"""Each record agrees with its operation: in the results' shapes, and in what the backward function is given."""

import numpy as np
import pytest

from hotloop import kernels
from hotloop.kernels import math as m
from hotloop.kernels.ops import records


@kernels.cell(gates=2, states=1, params=1)
def leaky(x, r, h, state, p):
    c = m.sigmoid(x[0] + r[0]) * state[0] + m.tanh(x[1] + r[1])
    return m.tanh(p[0] * c), (c,)


def real(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def sequence(gates):
    return real(2, 3, 4), real(gates * 5, 4), real(gates * 5, 5)


IMAGES = real(2, 4, 6, 7)
WINDOW = {"stride": (2, 1), "padding": 1, "dilation": (1, 2), "groups": 2}
GATED = {"activation": lambda z, gate: z * m.sigmoid(gate), "operands": (real(6, 1, 1),)}
CALLS = {  # the positional arguments and the options of a call of each operation
    "activate": ((IMAGES, "tanh"), {}),
    "attention": (
        (real(2, 4, 3, 5), real(2, 2, 6, 5), real(2, 2, 6, 7), real(4, 1, 6)),
        {"causal": True, "dropout": 0.25, "seed": 1},
    ),
    "avg_pool": ((IMAGES, 2), {"padding": 1, "count_include_pad": False}),
    "batch_norm": ((IMAGES, real(4)), {"eps": 0.1}),
    "conv": ((IMAGES, real(6, 2, 3, 2), real(6)), WINDOW | GATED),
    "conv_transpose": ((IMAGES, real(4, 3, 3, 2)), WINDOW | {"output_padding": (1, 0)}),
    "dropout": ((IMAGES, 0.5), {"seed": 1}),
    "elementwise": ((lambda a, b: a * b, real(3, 1), real(4)), {}),
    "embedding": ((real(5, 3), np.array([[1, 4], [1, 0]])), {}),
    "group_norm": ((real(2, 4, 3), 2, real(4), real(4)), {"activation": "swish"}),
    "gru": (sequence(3), {"b_hh": real(15), "h0": real(2, 5)}),
    "huber_loss": ((real(4, 5), real(5, 4).T, real(4, 1)), {"delta": 0.4, "reduction": "none"}),
    "layer_norm": ((real(3, 5), real(5)), {"bias": real(5)}),
    "local_response_norm": ((IMAGES, 3), {"alpha": 0.5}),
    "loss": (("huber", real(4, 5), real(5, 4).T), {"delta": 0.4}),
    "lp_pool": ((IMAGES, 2.0, 2), {}),
    "lstm": (sequence(4), {"c0": real(2, 5), "reverse": True, "w_hr": real(5, 5)}),
    "matmul": ((real(2, 3, 5), real(5)), GATED | {"operands": (real(2, 3),)}),
    "max_pool": ((IMAGES, 3), {"stride": 2, "ceil_mode": True}),
    "prelu": ((IMAGES, real(4)), {}),
    "recurrent": ((leaky, *sequence(2)), {"params": real(1, 5)}),
    "rms_norm": ((real(3, 5), real(5)), {"eps": 0.1}),
    "rnn": ((*sequence(1), real(5)), {}),
    "rowwise": ((lambda row, a, b: row.sum(a * b), real(3, 4), real(3, 1)), {"axis": 0}),
    "selective_scan": (
        (real(2, 35, 4), real(35, 2, 4).swapaxes(0, 1) ** 2, -(real(4, 3) ** 2), real(2, 35, 3), real(2, 3, 35).mT),
        {"d": real(4), "h0": real(2, 4, 3)},
    ),
    "softmax": ((real(3, 5),), {"axis": 0}),
    "softmax_cross_entropy": ((real(3, 5), np.array([1, 4, 0])), {"reduction": "none"}),
    "upsample": ((IMAGES, (2, 3)), {}),
}


def test_each_operation_with_a_backward_function_has_a_record_and_a_call_here():
    differentiable = {name.removesuffix("_backward") for name in kernels.__all__ if name.endswith("_backward")}
    found = {name: record for name, record in vars(records).items() if isinstance(record, records.Record)}
    assert differentiable == set(found) == set(CALLS)
    for name, record in found.items():
        assert (record.forward, record.backward) == (getattr(kernels, name), getattr(kernels, name + "_backward"))


@pytest.mark.parametrize("name", CALLS)
def test_a_record_gives_the_shapes_and_the_gradients_of_its_operation(name):
    record = getattr(records, name)
    arguments = record.bind(*CALLS[name])
    results, operands = record.run(arguments), record.operands_in(arguments)
    assert record.result_shapes(arguments) == [value.shape for value in results.values() if hasattr(value, "shape")]

    upstream = [real(*results[result].shape) for result in record.results]
    needs = [operand is not None and operand.dtype.kind == "f" for operand in operands]
    out = [np.empty_like(operand) if needed else None for operand, needed in zip(operands, needs, strict=True)]
    record.gradients(arguments, results, upstream, needs=needs, out=out)
    for index in np.flatnonzero(needs):
        direction, totals = np.cos(3 * operands[index]), []
        for step in 1e-6, -1e-6:
            moved = [*operands[:index], operands[index] + step * direction, *operands[index + 1 :]]
            changed = record.run(record.with_operands(arguments, moved)).values()
            totals.append(sum(np.sum(a * b) for a, b in zip(changed, upstream, strict=False)))
        assert np.sum(out[index] * direction) == pytest.approx((totals[0] - totals[1]) / 2e-6, rel=1e-6, abs=1e-6)


def test_binding_refuses_what_python_would():
    with pytest.raises(TypeError, match="too many positional"):
        records.softmax.bind((IMAGES, 1), {})
    with pytest.raises(TypeError, match="multiple values"):
        records.softmax.bind((IMAGES,), {"x": IMAGES})
