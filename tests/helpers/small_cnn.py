"""A small CNN for the tests of the back end of `torch.compile`."""

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Linear(8, 4)
        self.norm.running_mean.normal_()

    def forward(self, x):
        return self.head(F.max_pool2d(self.norm(self.conv(x)).relu(), 2).mean((2, 3)))


def images(batch=2, height=6, width=8):
    return torch.randn(batch, 3, height, width)


def compiled(model, **options):
    return torch.compile(model, backend="hotloop", **options)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
