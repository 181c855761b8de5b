"""Memory is flat over many steps; memory and work are linear in the sizes. bench/bench_growth.py has the times."""

import numpy as np
import pytest
from growth import GROWING
from support import peak_bytes, planned_steps, run_python

from hotloop import kernels
from hotloop.kernels.core import layout
from hotloop.kernels.cpu.runtime import scratch

pytestmark = pytest.mark.slow


def test_memory_is_flat_over_ten_thousand_steps():
    """Of a network whose pass is one plan, and of one whose pass is not, whose sequences have many lengths."""
    code = """
        import numpy as np
        from hotloop import layers as L, optim, training

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * 4096

        images = [L.ConvolutionLayer(8, 3), L.BatchNormalization(), L.DropoutLayer(0.1), L.OutputLayer(3)]
        words = [L.EmbeddingSequenceLayer(9, 4), L.GRU(5), L.GlobalPoolingLayer("avg"), L.OutputLayer(3)]
        for layers, shape, batch in [
            (images, (2, 6, 6), lambda _: np.ones((4, 2, 6, 6), "f4")),
            (words, (None,), lambda step: np.ones((4, 1 + step % 20), int)),
        ]:
            net = L.MultiLayerNetwork(layers, input_shape=shape, seed=0)
            opt = optim.Adam(net.parameters())
            for step in range(-2000, 10_000):
                start = resident() if step <= 0 else start
                training.train_on_batch(net, opt, batch(step), np.arange(4) % 3)
            print(resident() - start)
    """
    assert max(map(int, run_python(code).stdout.split())) < 320_000  # 32 bytes a step would show


@pytest.mark.parametrize("case", GROWING)
def test_memory_and_planned_work_are_linear(case, monkeypatch):
    def measured(scale):
        run = GROWING[case](scale)
        monkeypatch.setattr(scratch, "borrow", lambda size: layout.aligned(size, (size,), np.dtype("u1"), None))
        return np.array([peak_bytes(run), sum(schedule.work for _, _, schedule in planned_steps(run))])

    ratios = measured(10) / measured(1)
    assert (ratios > 1.5).all()
    assert (ratios < 11).all()


@pytest.mark.parametrize("additive", [False, True])
def test_the_memory_of_attention_is_linear_in_the_length(additive, monkeypatch):
    def peak(length):
        x, mask = np.ones((1, 2, length, 8), "f4"), np.ones(length, "f4" if additive else bool)
        options = {"mask": mask, "causal": True, "dropout": 0.1, "seed": 0}

        def run():
            y, logsumexp = kernels.attention(x, x, x, **options)
            kernels.attention_backward(x, x, x, x, y=y, logsumexp=logsumexp, needs=(*[True] * 3, additive), **options)

        return peak_bytes(run)

    monkeypatch.setattr(scratch, "borrow", lambda size: layout.aligned(size, (size,), np.dtype("u1"), None))
    assert peak(4096) < min(4.4 * peak(1024), 4096**2)  # the second is one head's scores, at a byte each
