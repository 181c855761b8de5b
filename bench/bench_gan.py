"""A Wasserstein GAN with a gradient penalty, trained with and without `accelerate`."""

import copy

import pytest
import torch
from torch import nn

from hotloop.bench import timing
from hotloop.interop.torch import accelerate

BATCH, NOISE, WIDTH = 32, 64, 64


def strided():
    """DCGAN's generator and critic, for images of 32 x 32."""
    up = [nn.ConvTranspose2d(NOISE, 4 * WIDTH, 4)]
    for inputs, outputs in (4 * WIDTH, 2 * WIDTH), (2 * WIDTH, WIDTH), (WIDTH, 3):
        up += nn.BatchNorm2d(inputs), nn.ReLU(), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)
    down = []
    for inputs, outputs in (3, WIDTH), (WIDTH, 2 * WIDTH), (2 * WIDTH, 4 * WIDTH):
        down += nn.Conv2d(inputs, outputs, 4, 2, 1), nn.LeakyReLU(0.2)
    return nn.Sequential(*up, nn.Tanh()), nn.Sequential(*down, nn.Conv2d(4 * WIDTH, 1, 4))


class Residual(nn.Sequential):
    def __init__(self):
        super().__init__(*[part for _ in range(2) for part in (nn.ReLU(), nn.Conv2d(WIDTH, WIDTH, 3, padding=1))])

    def forward(self, x):
        return x + super().forward(x)


def residual():
    """Blocks of 3 x 3 convolutions, with upsampling and pooling between them."""
    up = [part for _ in range(3) for part in (nn.Upsample(scale_factor=2), Residual())]
    down = [part for _ in range(3) for part in (Residual(), nn.AvgPool2d(2))]
    generator = nn.Sequential(nn.ConvTranspose2d(NOISE, WIDTH, 4), *up, nn.Conv2d(WIDTH, 3, 3, padding=1), nn.Tanh())
    return generator, nn.Sequential(nn.Conv2d(3, WIDTH, 3, padding=1), *down, nn.Conv2d(WIDTH, 1, 4))


def training(generator, critic):
    """A function that takes one step for each network, and gives their losses."""
    optimisers = [torch.optim.Adam(net.parameters(), 1e-4, (0.0, 0.9), 1e-4) for net in (critic, generator)]
    random = torch.Generator().manual_seed(0)
    real = nn.functional.interpolate(torch.randn(BATCH, 3, 4, 4, generator=random), 32, mode="bilinear").tanh()

    def descend(optimiser, loss):
        optimiser.zero_grad()
        loss.backward(inputs=optimiser.param_groups[0]["params"])
        optimiser.step()
        return loss.item()

    def step():
        fake = generator(torch.randn(BATCH, NOISE, 1, 1, generator=random))
        between = torch.lerp(real, fake.detach(), torch.rand(BATCH, 1, 1, 1, generator=random)).requires_grad_()
        (slopes,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = 10 * (slopes.flatten(1).norm(dim=1) - 1).square().mean()
        loss = descend(optimisers[0], critic(fake.detach()).mean() - critic(real).mean() + penalty)
        return loss, descend(optimisers[1], -critic(fake).mean())

    return step


@pytest.mark.parametrize("make", [strided, residual])
def test_the_same_losses_in_less_time(make, capsys):
    torch.manual_seed(0)
    networks = make()
    steps = {"hotloop": training(*map(accelerate, copy.deepcopy(networks))), "PyTorch": training(*networks)}
    ours, theirs = (torch.tensor([step() for _ in range(6)]) for step in steps.values())
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    result = timing.rated(timing.best_times(steps, 3), 0, 0, "float32")
    with capsys.disabled():
        print(f"\n{make.__name__}: {result}; the losses of six steps differ by {(ours - theirs).abs().max():.1e}")
