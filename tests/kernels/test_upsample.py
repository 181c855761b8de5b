import numpy as np
import pytest
import torch.nn.functional as F
from kernel_pairs import check_pair
from support import normal

from hotloop import kernels


@pytest.mark.parametrize(
    ("shape", "factors"), [((2, 3, 5), (3,)), ((2, 17, 4, 9), (2, 1)), ((1, 1, 2, 3, 4), (2, 3, 2))]
)
@pytest.mark.parametrize("seed", range(3))
def test_upsample(shape, factors, seed, dtype):
    x = normal(np.random.default_rng(seed), dtype, *shape)
    check_pair("upsample", lambda x: F.interpolate(x, scale_factor=factors), [x], dtype, factors)


def test_wrong_factors_and_gradients_are_refused():
    x = np.ones((2, 3, 4))
    with pytest.raises(ValueError, match="scale_factor must be at least 1"):
        kernels.upsample(x, 0)
    with pytest.raises(ValueError, match=r"dy must have shape \(2, 3, 8\)"):
        kernels.upsample_backward(x, x, 2)
