"""Both passes of some kernels, with one size that can be multiplied."""

import numpy as np

from hotloop import kernels


def _conv(batch, width):
    x, w = np.ones((batch, 32, width, 48), "f4").transpose(0, 3, 1, 2), np.ones((48, 48, 3, 3), "f4")
    return lambda: kernels.conv_backward(kernels.conv(x, w, padding=1), x, w, padding=1)


def _lstm(batch, steps):
    x, w = np.ones((batch, steps, 96), "f4"), np.full((384, 96), 0.01, "f4")
    return lambda: kernels.lstm_backward(x, kernels.lstm(x, w, w).saved)


GROWING = {
    "convolution, batch": lambda scale: _conv(8 * scale, 32),
    "convolution, image": lambda scale: _conv(4, 64 * scale),
    "LSTM, batch": lambda scale: _lstm(16 * scale, 50),
    "LSTM, sequence": lambda scale: _lstm(16, 50 * scale),
}
