"""Bad arguments get an error that names them, before anything is written."""

import numpy as np
import pytest
import torch

from hotloop import kernels as K


def ones(*shape):
    return np.ones(shape, np.float32)


def read_only(array):
    array.flags.writeable = False
    return array


X, W, Y, A, B, C = ones(2, 4, 6, 6), ones(6, 4, 3, 3), ones(2, 6, 4, 4), ones(3, 4), ones(4, 5), ones(4)
LABELS = np.array([0, 1, 3])
BAD = [
    (TypeError, "each of needs must be True or False", lambda: K.conv_backward(Y, X, W, needs=("dx", True, True))),
    (TypeError, "accumulate must be True or False", lambda: K.conv_backward(Y, X, W, accumulate="no")),
    (TypeError, "x must be a NumPy array or support DLPack, got list", lambda: K.conv([[[1.0]]], W)),
    (TypeError, "x must be bfloat16, float16, float32 or float64, got int64", lambda: K.conv(X.astype(int), W)),
    (TypeError, "x must be bfloat16, float16, float32 or float64, got >f4", lambda: K.conv(X.astype(">f4"), W)),
    (TypeError, "w must be float32 like the other arrays, got float64", lambda: K.conv(X, W.astype(float))),
    (TypeError, "x must be a plain array", lambda: K.conv(np.ma.array(X), W)),
    (TypeError, "w must be readable on the CPU", lambda: K.conv(X, torch.ones(W.shape, requires_grad=True))),
    (ValueError, r"x must be \(N, C, \*spatial\)", lambda: K.conv(A, A)),
    (ValueError, "w must be .* with 4 axes", lambda: K.conv(X, W[0])),
    (ValueError, "w must be .* none empty", lambda: K.conv(X, W[:0])),
    (ValueError, "x must have 8 channels", lambda: K.conv(X, W, groups=2)),
    (ValueError, "groups must divide the 6 filters", lambda: K.conv(X, W[:, :1], groups=4)),
    (ValueError, "groups must be at least 1", lambda: K.conv(X, W, groups=0)),
    (ValueError, r"bias must have shape \(6,\), got \(4,\)", lambda: K.conv(X, W, C)),
    (ValueError, "stride must be at least 1, got 0", lambda: K.conv(X, W, stride=(1, 0))),
    (ValueError, "stride must be at most", lambda: K.conv(X, W, stride=2**63)),
    (TypeError, "stride must be an integer, got 1.0", lambda: K.conv(X, W, stride=1.0)),
    (ValueError, "dilation must .* each of 2 spatial axes", lambda: K.conv(X, W, dilation=(1, 1, 1))),
    (ValueError, "padding must be at least 0", lambda: K.conv(X, W, padding=-1)),
    (ValueError, "padding must have an integer or a", lambda: K.conv(X, W, padding=[(1, 1, 1), 0])),
    (ValueError, "padding must be one of", lambda: K.conv(X, W, padding="full")),
    (ValueError, "padding='causal' needs one spatial axis", lambda: K.conv(X, W, padding="causal")),
    (ValueError, "x must be at least as large as the window, which spans 7", lambda: K.conv(X, W, dilation=3)),
    (ValueError, "x must have no empty spatial axis", lambda: K.conv(X[:, :, :0], W, padding=3)),
    (ValueError, "activation must be one of .* got 'rely'", lambda: K.conv(X, W, activation="rely")),
    (ValueError, "algorithm must be one of", lambda: K.conv(X, W, algorithm="fft")),
    (ValueError, "algorithm='winograd' needs", lambda: K.conv(X[:, :, 0], W[:, :, 0], algorithm="winograd")),
    (ValueError, "algorithm='winograd' needs", lambda: K.conv(X, W, stride=3, algorithm="winograd")),
    (ValueError, r"w must be \(C, K/groups", lambda: K.conv_transpose(X, W)),
    (ValueError, "groups must divide the 6 channels", lambda: K.conv_transpose(Y, W, groups=4)),
    (ValueError, "output_padding must be less than", lambda: K.conv_transpose(Y, W, stride=2, output_padding=2)),
    (
        ValueError,
        "output_padding must be 0 with",
        lambda: K.conv_transpose(Y, W, stride=2, padding="same", output_padding=1),
    ),
    (ValueError, "must leave 1 to .* outputs on each axis, got 0", lambda: K.conv_transpose(Y, W, padding=3)),
    (ValueError, "dy must have shape", lambda: K.conv_transpose_backward(Y, Y, W)),
    (ValueError, "out must have shape", lambda: K.conv(X, W, out=X)),
    (ValueError, "out must be writeable", lambda: K.conv(X, W, out=read_only(Y.copy()))),
    (ValueError, "out must not share memory with x", lambda: K.conv(X, W[:4], padding=1, out=X[::-1])),
    (
        ValueError,
        "out must not overlap itself",
        lambda: K.matmul(A, B, out=np.ndarray((3, 5), "f4", ones(9), 0, (4, 4))),
    ),
    (ValueError, "out must be aligned", lambda: K.activate(C, "relu", out=np.ndarray(4, "f4", bytearray(17), 1))),
    (ValueError, "out must not share memory with x", lambda: K.activate(C, "relu", out=C[::-1])),
    (ValueError, "dy must have shape", lambda: K.conv_backward(X, X, W)),
    (ValueError, "y must have shape", lambda: K.conv_backward(Y, X, W, activation="relu", y=X)),
    (ValueError, "needs must be a tuple", lambda: K.conv_backward(Y, X, W, needs=True)),
    (ValueError, "out must be a tuple", lambda: K.conv_backward(Y, X, W, out=X.copy())),
    (ValueError, "out must be the arrays to add to", lambda: K.conv_backward(Y, X, W, accumulate=True)),
    (
        ValueError,
        r"out\[0\] \(dx\) must be None",
        lambda: K.conv_backward(Y, X, W, needs=(0, 1, 1), out=(X.copy(), None, None)),
    ),
    (
        ValueError,
        r"out\[1\] \(dw\) must not share memory with w",
        lambda: K.conv_backward(Y, X, W, out=(None, W, None)),
    ),
    (
        ValueError,
        r"out\[2\] .* with out\[1\]",
        lambda: K.matmul_backward(ones(3, 5), A, B, out=(None, b := B.copy(), b[0])),
    ),
    (ValueError, "b must have 4 rows", lambda: K.matmul(A, A)),
    (ValueError, "a and b must have at least one axis", lambda: K.matmul(ones(), B)),
    (ValueError, "batch axes of a and b must broadcast", lambda: K.matmul(ones(2, 3, 4), ones(3, 4, 5))),
    (ValueError, "kernel_size must be at least 1", lambda: K.max_pool(X, 0)),
    (ValueError, "padding must be smaller than the window", lambda: K.avg_pool(X, 2, padding=2)),
    (ValueError, "dy must have shape", lambda: K.max_pool_backward(Y, X, 2)),
    (ValueError, r"x must be \(N, C, ...\)", lambda: K.batch_norm(C)),
    (ValueError, "mean and var must be given together, got only mean", lambda: K.batch_norm(X, mean=C)),
    (ValueError, "x must have values", lambda: K.batch_norm(X[:0])),
    (ValueError, "eps must be in", lambda: K.batch_norm(X, eps=float("nan"))),
    (ValueError, "weight must have shape", lambda: K.batch_norm(X, ones(5))),
    (TypeError, "var must be a NumPy array", lambda: K.batch_norm_backward(X, X, mean=C, var=None)),
    (ValueError, "x must have an axis 2", lambda: K.softmax(A, axis=2)),
    (ValueError, "logits must have an axis 1", lambda: K.softmax_cross_entropy(C, LABELS)),
    (ValueError, r"labels must be in \[0, 4\), got 4", lambda: K.softmax_cross_entropy(A, LABELS + 1)),
    (ValueError, r"labels must be in \[0, 4\), got -1", lambda: K.softmax_cross_entropy_backward(A, LABELS - 1)),
    (ValueError, "labels must be integers of shape", lambda: K.softmax_cross_entropy(A, LABELS * 1.0)),
    (ValueError, "reduction must be one of", lambda: K.softmax_cross_entropy(A, LABELS, reduction="max")),
    (ValueError, "dloss must have shape", lambda: K.softmax_cross_entropy_backward(A, LABELS, dloss=C)),
    (
        ValueError,
        r"out\[1\] .* class numbers",
        lambda: K.softmax_cross_entropy_backward(A, LABELS, out=(None, ones(3), None)),
    ),
    (ValueError, "class_weights must have shape", lambda: K.softmax_cross_entropy(A, LABELS, class_weights=ones(3))),
    (ValueError, r"labels must have shape \(3, 4\), got \(4,\)", lambda: K.huber_loss(A, C)),
    (TypeError, "labels must be float32", lambda: K.huber_loss(A, A.astype(float))),
    (TypeError, "predictions must be bfloat16, float16, float32 or float64", lambda: K.huber_loss(LABELS, LABELS)),
    (TypeError, "weights must be float32", lambda: K.huber_loss(A, A, np.ones((3, 1)))),
    (ValueError, r"weights must be .* \(3, 1\) for one per example; got \(4,\)", lambda: K.huber_loss(A, A, C)),
    (ValueError, "weights must be a scalar", lambda: K.huber_loss_backward(A[:1], A[:1], A)),
    (ValueError, "delta must be positive, got 0", lambda: K.huber_loss(A, A, delta=0)),
    (ValueError, "delta must be positive, got nan", lambda: K.huber_loss_backward(A, A, delta=np.nan)),
    (TypeError, "delta must be a real number", lambda: K.huber_loss(A, A, delta="1")),
    (ValueError, "reduction must be one of .* got 'avg'", lambda: K.huber_loss(A, A, reduction="avg")),
    (ValueError, r"dloss must have shape \(3, 4\)", lambda: K.huber_loss_backward(A, A, reduction="none", dloss=C)),
    (ValueError, "out must not share memory with labels", lambda: K.huber_loss(A + 1, A, reduction="none", out=A)),
    (ValueError, "with weights", lambda: K.huber_loss_backward(A + 1, A + 1, A, out=(A, None, None))),
    (ValueError, "name must be one of", lambda: K.loss("l3", A, A)),
    (TypeError, "the loss 'mse' takes no options, got from_logits", lambda: K.loss("mse", A, A, from_logits=True)),
    (ValueError, r"predictions must have shape \(N, 1\) or", lambda: K.loss("fmeasure", A, A)),
    (ValueError, "labels must have L columns", lambda: K.loss("mixture_density", A, A)),
    (ValueError, r"indices must be in \[0, 3\), got 3 at indices\[2\]", lambda: K.embedding(A, LABELS)),
    (TypeError, "indices must be integers, got float32", lambda: K.embedding(A, C)),
    (ValueError, "dy must have shape", lambda: K.embedding_backward(A, B, LABELS)),
    (ValueError, "values must have shape", lambda: K.RowSparse(LABELS, A, (5, 5))),
    (ValueError, "grad must have shape", lambda: K.apply_proximal_gradient_descent(A, 1, 1, 1, C)),
    (ValueError, "var must not share memory with grad", lambda: K.apply_proximal_gradient_descent(A, 1, 1, 1, A)),
    (ValueError, "grad must have shape", lambda: K.adam_step(C, A, ones(4), ones(4), 1)),
    (ValueError, "param must not share memory with grad", lambda: K.adam_step(C, C, ones(4), ones(4), 1)),
    (ValueError, "exp_avg_sq must not share memory with exp_avg", lambda: K.adam_step(C, ones(4), m := ones(4), m, 1)),
    (ValueError, "step must be at least 1", lambda: K.adam_step(C, ones(4), ones(4), ones(4), 0)),
    (ValueError, r"betas\[1\] must be in", lambda: K.adam_step(C, ones(4), ones(4), ones(4), 1, betas=(0.9, 1))),
]


@pytest.mark.parametrize(("error", "message", "call"), BAD, ids=[message for _, message, _ in BAD])
def test_is_refused(error, message, call):
    with pytest.raises(error, match=message):
        call()
    assert all((array == 1).all() for array in (X, W, Y, A, B, C))


def test_single_gradients_can_be_left_out_too():
    results = [
        K.max_pool_backward(X, X, 1, needs=(False,)),
        K.avg_pool_backward(X, X, 1, needs=(False,)),
        K.activate_backward(X, X, "relu", needs=(False,)),
        K.softmax_backward(A, A, needs=(False,)),
        K.embedding_backward(A, B[:, :4], LABELS, needs=(False,)),
    ]
    assert results == [(None,)] * 5


def test_a_bad_last_output_leaves_the_first_untouched():
    dx = np.full_like(X, 7)
    with pytest.raises(ValueError, match=r"out\[2\] \(dbias\) must have shape"):
        K.conv_backward(Y, X, W, out=(dx, None, ones(5)))
    assert (dx == 7).all()


def test_an_absurd_geometry_is_refused_by_the_planner():
    x, dy = (np.broadcast_to(np.float32(1), (1, 1, side, side)) for side in (2**19, 2**19 - 2**10 + 1))
    with pytest.raises(ValueError, match=r"at most 2\*\*56 steps"):
        K.conv_backward(dy, x, ones(1, 1, 2**10, 2**10), needs=(False, True, False))


def test_dlpack_tensors_are_taken_without_a_copy():
    out = torch.zeros(3, 5)
    result = K.matmul(torch.ones(3, 4), torch.ones(5, 4).T, out=out)
    assert isinstance(result, np.ndarray)
    assert (out == 4).all()


def test_unaligned_inputs_and_strides_of_part_elements_work():
    records = np.zeros((3, 4), [("tag", "u1"), ("value", "f4")])
    records["value"] = np.arange(12).reshape(3, 4)
    assert K.matmul(records["value"], C).tolist() == [6, 22, 38]
