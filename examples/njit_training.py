"""A small convolutional network learns handwritten digits, wholly inside one `@njit` function.

python examples/njit_training.py
"""

import time

import numpy as np
from numba import njit
from sklearn.datasets import load_digits

from hotloop import kernels

FILTERS, CLASSES, BATCH, EPOCHS = 16, 10, 16, 10


@njit
def forward(images, parameters):
    filters, filter_bias, weights, bias = parameters
    features = kernels.conv(images, filters, filter_bias, stride=2, padding=1, activation="relu")
    rows = np.ascontiguousarray(features).reshape(len(images), -1)
    return features, rows, kernels.matmul(rows, weights, bias)


@njit
def train(images, labels, parameters, first_moments, second_moments):
    """Runs all epochs, and returns the mean loss of each."""
    filters, filter_bias, weights, bias = parameters
    losses, batches, step = np.zeros(EPOCHS), len(images) // BATCH, 0
    for epoch in range(EPOCHS):
        for start in range(0, batches * BATCH, BATCH):
            x, y = images[start : start + BATCH], labels[start : start + BATCH]
            features, rows, logits = forward(x, parameters)
            losses[epoch] += kernels.softmax_cross_entropy(logits, y).item() / batches

            dlogits = kernels.softmax_cross_entropy_backward(logits, y).dpredictions
            drows, dweights, dbias = kernels.matmul_backward(dlogits, rows, weights)
            _, dfilters, dfilter_bias = kernels.conv_backward(
                drows.reshape(features.shape), x, filters, bias=filter_bias, stride=2, padding=1, activation="relu",
                y=features, needs=(False, True, True),
            )  # fmt: skip

            step += 1
            rate = 0.01 * (1 - step / (EPOCHS * batches))
            kernels.adam_step(filters, dfilters, first_moments[0], second_moments[0], step, lr=rate)
            kernels.adam_step(filter_bias, dfilter_bias, first_moments[1], second_moments[1], step, lr=rate)
            kernels.adam_step(weights, dweights, first_moments[2], second_moments[2], step, lr=rate)
            kernels.adam_step(bias, dbias, first_moments[3], second_moments[3], step, lr=rate)
    return losses


def new_parameters(rng):
    """The parameters, and Adam's two moments for each."""
    filters = rng.standard_normal((FILTERS, 1, 3, 3), "f4") / 3
    weights = rng.standard_normal((FILTERS * 4 * 4, CLASSES), "f4") / 16
    parameters = filters, np.zeros(FILTERS, "f4"), weights, np.zeros(CLASSES, "f4")
    return parameters, tuple(map(np.zeros_like, parameters)), tuple(map(np.zeros_like, parameters))


def main():
    rng, digits = np.random.default_rng(0), load_digits()
    order = rng.permutation(len(digits.images))
    images, labels = (digits.images[order, None] / 16).astype("f4"), digits.target[order]
    for run in "with compiling", "compiled":
        parameters, *moments = new_parameters(rng)
        start = time.perf_counter()
        losses = train(images[:1400], labels[:1400], parameters, *moments)
        print(f"{EPOCHS} epochs, {run}: {time.perf_counter() - start:.3f} s, loss {losses[0]:.3f} to {losses[-1]:.3f}")
    predicted = forward(images[1400:], parameters)[2].argmax(1)
    print(f"test accuracy: {np.mean(predicted == labels[1400:]):.3f}")


if __name__ == "__main__":
    main()
