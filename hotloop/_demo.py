"""`hotloop demo`: a small convolutional network, trained and tested."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence

from tqdm.auto import tqdm

from hotloop import layers, optim, training

from . import get_cache_dir, get_num_threads
from ._datasets import Dataset


def network(
    input_shape: Sequence[int], classes: int = 10, widths: Sequence[int] = (32, 64), seed: int = 0
) -> layers.MultiLayerNetwork:
    """The demo's CNN: for each width, two of (3 x 3 convolution, batch norm, ReLU) and a max pool; then two dense
    layers.
    """
    parts: list[layers.Layer] = []
    for width in widths:
        for _ in range(2):
            parts.append(layers.ConvolutionLayer(width, kernel_size=3, padding=1))
            parts += layers.BatchNormalization(), layers.ActivationLayer("relu")
        parts.append(layers.SubsamplingLayer("max", kernel_size=2, stride=2))
    parts += layers.DenseLayer(128, activation="relu"), layers.OutputLayer(classes)
    return layers.MultiLayerNetwork(parts, input_shape=input_shape, seed=seed)


class _CompileNotice(logging.Handler):
    said = False

    def emit(self, record: logging.LogRecord) -> None:
        if not self.said:
            tqdm.write(f"compiling kernels for this CPU; they are kept for next time in {get_cache_dir()}")
        self.said = True
        tqdm.write(f"  {record.getMessage()}")


@contextlib.contextmanager
def _announcing_compiles() -> Iterator[None]:
    log, notice = logging.getLogger("hotloop.compile"), _CompileNotice()
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(notice)
    try:
        yield
    finally:
        log.removeHandler(notice)
        log.setLevel(level)


def run(data: Dataset, epochs: int, seed: int) -> None:
    classes = int(max(data.train_labels.max(), data.test_labels.max())) + 1
    net = network(data.train_images.shape[1:], classes, seed=seed)
    steps = max(epochs * -(-len(data.train_images) // 64), 1)
    opt = optim.Adam(net.parameters(), lr=optim.schedules.Poly(1e-3, 1, steps))  # straight down to 0
    print(f"{data.name}: {len(data.train_images)} images to train on, {len(data.test_images)} held out")
    print(f"{net.num_params():,} parameters, {get_num_threads()} threads", flush=True)
    with _announcing_compiles():
        x, y = data.train_images, data.train_labels
        net.score_and_output(x[:64], y[:64], backprop=True)  # compiles; trains nothing
        start = time.perf_counter()
        training.fit(net, opt, x, y, batch_size=64, epochs=epochs, seed=seed, metrics=["accuracy"])
        print(f"trained in {time.perf_counter() - start:.1f} s")
        result = training.evaluate(net, data.test_images, data.test_labels, batch_size=64, metrics=["accuracy"])
    print(f"test accuracy {result['accuracy']:.3f}")
