"""PyTorch's operators take CUDA tensors. The emulator's memory is the host's, so tensors only have to say so."""

import pytest
import torch

from hotloop.interop import torch as ht

CASES = {
    "linear": (ht.linear, [(3, 5), (4, 5), (4,)]),
    "huber": (lambda a, y: ht.huber_loss(a, y, delta=0.4), [(4, 5), (4, 5)]),
    "attention": (ht.scaled_dot_product_attention, [(2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 4)]),
    "lstm": (lambda *args: sum(result.sum() for result in ht.lstm(*args)), [(2, 3, 4), (20, 4), (20, 5), (20,)]),
}


def exported(tensor):
    strides = tuple(step * tensor.itemsize for step in tensor.stride())
    return {
        "shape": tuple(tensor.shape),
        "strides": strides,
        "typestr": "<f4",
        "data": (tensor.data_ptr() or 16, False),
    }


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_those_on_the_cpu(case, emulated, monkeypatch):
    function, shapes = CASES[case]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def both_passes():
        y = function(*inputs)
        return y, *torch.autograd.grad(y.sum(), inputs)

    expected, emulated.events = both_passes(), []
    on_gpu = {"is_cpu": False, "is_cuda": True, "get_device": lambda _: 0, "__dlpack_device__": lambda _: (2, 0)}
    with monkeypatch.context() as patch:
        for name, value in (on_gpu | {"exported": exported}).items():
            patch.setattr(torch.Tensor, name, value, raising=False)
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 77, raising=False)
        found = [both_passes(), both_passes()]
    torch.testing.assert_close(found, [expected, expected])
    assert {handle for _, handle in emulated.events} == {77, "waits for 77", "waits for 0"}
