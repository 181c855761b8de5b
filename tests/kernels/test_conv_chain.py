"""Chains of convolutions, against the reference's convolutions in turn."""

import numpy as np
from support import assert_close, normal

from hotloop import kernels
from hotloop.kernels import reference
from hotloop.kernels.ops.conv_chain import Stage, conv_chain


def in_turn(x, stages):
    for stage in stages:
        x = reference.conv(x, **stage._asdict())
    return x


def test_a_block_with_packed_weights_and_a_residual(dtype):
    rng = np.random.default_rng(0)
    x = normal(rng, dtype, 2, 5, 9, 8)
    stages = [
        Stage(normal(rng, dtype, 20, 5, 1, 1), normal(rng, dtype, 20), activation="relu"),
        Stage(normal(rng, dtype, 20, 1, 3, 3), padding=1, groups=20, activation="relu"),
        Stage(normal(rng, dtype, 5, 20, 1, 1), activation=lambda z, skip: z + skip, operands=(x,)),
    ]
    packed = [stage._replace(w=kernels.pack(stage.w)) for stage in stages]
    assert_close(conv_chain(x, packed), in_turn(x, stages), dtype)
