"""Writing a `ComputationGraph` of images one call at a time."""

import numpy as np

from hotloop import layers as L


class Builder(dict):
    def add(self, unit, *sources):
        self[name := f"v{len(self)}"] = unit, *sources
        return name

    def conv(self, x, channels, size=3, kind=L.ConvolutionLayer, **options):
        return self.add(kind(channels, size, padding=size // 2, **options), x)

    def normed(self, x, channels, size=3, **options):
        return self.add(L.BatchNormalization(), self.conv(x, channels, size, has_bias=False, **options))

    def relu(self, x):
        return self.add(L.ActivationLayer("relu"), x)

    def network(self, x, shape, dtype):
        last = self.add(L.OutputLayer(3), self.add(L.GlobalPoolingLayer("avg"), x))
        net = L.ComputationGraph(self, inputs={"x": shape}, outputs=last, seed=0, dtype=dtype)
        for key, value in net.param_table().items():
            if not key.endswith("W"):
                value[...] = np.random.default_rng(value.size).uniform(0.5, 1, value.shape)
        return net
