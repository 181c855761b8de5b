"""Whose arrays the operations take, on which stream, and what they refuse."""

import concurrent.futures
import gc
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import cupy
import numpy as np
import pytest
import torch
from support import run_python

from hotloop import kernels, optim

from .mirror import foreign

pytestmark = pytest.mark.every_case
VALUES = np.array([[-1, 2, -3], [4, -5, 6]], np.float32)


def test_results_are_cupys_arrays_in_the_order_of_the_input():
    x = cupy.asarray(np.ones((2, 5, 6, 3), np.float32)).transpose(0, 3, 1, 2)
    y = kernels.conv(x, cupy.asarray(np.ones((4, 3, 1, 1), np.float32)))
    assert type(y) is cupy.ndarray
    assert y.transpose(0, 2, 3, 1).flags.c_contiguous
    np.testing.assert_array_equal(y.get(), np.full((2, 4, 5, 6), 3))


def test_an_upload_is_row_major_or_column_major():
    values = np.ones((2, 3, 4), np.float32)
    assert cupy.asarray(values.transpose(0, 2, 1)).flags.c_contiguous
    assert cupy.asarray(values.T).flags.f_contiguous


def test_the_cuda_array_interface_is_taken_without_a_copy():
    x = cupy.asarray(VALUES)
    kernels.activate(foreign(x), "relu", out=foreign(x))
    np.testing.assert_array_equal(x.get(), VALUES.clip(0))
    with pytest.raises(ValueError, match="out must be writeable"):
        kernels.activate(x, "tanh", out=foreign(x, read_only=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: kernels.matmul(x, VALUES.T), "b must be on GPU 0 like the other arrays, got an array on the CPU"),
        (lambda x: kernels.matmul(VALUES, x.T), "b must be on the CPU like the other arrays, got an array on GPU 0"),
        (lambda x: kernels.matmul(x, kernels.pack(VALUES.T)), "b must be on GPU 0"),
        (lambda x: kernels.activate(x, "relu", out=VALUES.copy()), "out must be on GPU 0"),
        (lambda x: kernels.activate_backward(VALUES, VALUES, "relu", out=[x]), r"out\[0\] \(dx\) must be on the CPU"),
        (lambda x: kernels.huber_loss(VALUES, VALUES, x), "weights must be on the CPU"),
        (lambda x: kernels.elementwise(kernels.math.fma, x, 2.0, VALUES), r"operands\[2\] must be on GPU 0"),
        (lambda x: kernels.embedding(VALUES, cupy.asarray(np.arange(2))), "indices must be on the CPU"),
        (lambda x: kernels.adam_step(x, x.copy(), x.copy(), VALUES.copy(), 1), "exp_avg_sq must be on GPU 0"),
        (lambda x: kernels.rnn(x[None], x[:1], x[:1, :1], h0=VALUES[:1, :1]), "h0 must be on GPU 0"),
        (lambda x: optim.Parameter(x, VALUES), "grad must be on GPU 0"),
        (lambda x: kernels.softmax(x, out=x), "out must not share memory with x"),
        (lambda x: kernels.softmax(cupy.ndarray(2, "f4", x.data + 2)), "x must be aligned"),
    ],
)
def test_mixed_devices_and_bad_memory_are_refused(call, message):
    x = cupy.asarray(VALUES)
    with pytest.raises(ValueError, match=message):
        call(x)
    np.testing.assert_array_equal(x.get(), VALUES)


def test_each_gpu_has_its_own_arrays(emulated):
    with cupy.cuda.Device(1):
        x = cupy.asarray(VALUES)
    assert kernels.softmax(x).device.id == 1
    assert emulated.device == 0
    with pytest.raises(ValueError, match="b must be on GPU 1 like the other arrays, got an array on GPU 0"):
        kernels.matmul(x, cupy.asarray(VALUES.T))


def test_one_optimiser_may_have_parameters_on_two_gpus(emulated):
    params = []
    for device in 0, 1:
        with cupy.cuda.Device(device):
            params.append(optim.Parameter(cupy.asarray(np.ones(5)), cupy.asarray(np.full(5, 3.0))))
    (opt := optim.Adam(params, lr=0.25, eps=0)).step()
    opt.zero_grad(set_to_none=False)
    for param in params:
        np.testing.assert_allclose([param.data.get(), param.grad.get()], [[0.75] * 5, [0] * 5])


def test_a_sparse_gradient_may_be_on_another_gpu_than_the_current(emulated):
    with cupy.cuda.Device(1):
        table, values, indices = map(cupy.asarray, (np.ones((3, 2)), np.ones((1, 2)), np.array([1], np.int32)))
    params = [optim.Parameter(np.ones(1)), optim.Parameter(table, kernels.RowSparse(indices, values, (3, 2)))]
    optim.SGD(params, lr=0.5).step()
    np.testing.assert_array_equal(table.get()[:, 0], [1, 0.5, 1])


def test_launches_go_to_cupys_current_stream(emulated):
    emulated.events = []
    with cupy.cuda.Stream(non_blocking=True) as stream:
        kernels.huber_loss(x := cupy.asarray(VALUES), x)
    assert {handle for _, handle in emulated.events} == {stream.ptr}


class Tensor:
    """As much of PyTorch's as a call needs."""

    is_cuda, requires_grad, get_device, is_neg = True, False, int, bool

    def __init__(self, array):
        self.exported = lambda: foreign(array).__cuda_array_interface__
        self.__dlpack__, self.__dlpack_device__, self.owner = None, lambda: (2, 0), array
        self.shape, self.dtype, self.data_ptr = array.shape, f"torch.{array.dtype}", lambda: array.data.ptr
        self.stride = lambda: tuple(step // array.itemsize for step in array.strides)


@pytest.fixture
def _on_a_side_stream(monkeypatch):
    stand_in = SimpleNamespace(Tensor=Tensor, _C=SimpleNamespace(_cuda_getCurrentRawStream=lambda _: 77))
    monkeypatch.setitem(sys.modules, "torch", stand_in)


@pytest.mark.usefixtures("_on_a_side_stream")
def test_a_tensor_is_taken_at_its_strides_and_lives_as_long_as_a_result_on_its_memory():
    x, out = Tensor(cupy.asarray(VALUES).T[1:]), Tensor(cupy.asarray(np.zeros((2, 4), np.float32))[:, ::2])
    y, alive = kernels.activate(x, "relu", out=out), weakref.ref(out)
    del out
    np.testing.assert_array_equal(alive().owner.get(), VALUES.T[1:].clip(0))
    del y
    gc.collect()
    assert alive() is None
    with pytest.raises(ValueError, match="x must be aligned"):
        kernels.softmax(Tensor(cupy.ndarray(2, "f4", x.owner.data + 2)))


def test_pytorch_has_the_private_function_that_gives_its_stream():
    """A build for the CPU only declares it."""
    assert (
        "def _cuda_getCurrentRawStream(device: _int) -> _int"
        in Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    )


@pytest.mark.usefixtures("_on_a_side_stream")
@pytest.mark.parametrize("first", [lambda x: x, foreign], ids=["CuPy's", "another library's"])
def test_pytorchs_stream_is_used_wherever_its_tensor_stands(first, emulated):
    x, out, emulated.events = first(cupy.asarray(VALUES)), Tensor(cupy.asarray(VALUES)), []
    kernels.activate(x, "relu", out=out)
    optim.SGD([optim.Parameter(x, out)], lr=1).step()
    assert {handle for _, handle in emulated.events} == {77, "waits for 77", "waits for 0"}


def test_the_stream_that_an_interface_names_waits_and_is_waited_for(emulated):
    x, out, emulated.events = foreign(cupy.asarray(VALUES)), foreign(cupy.asarray(VALUES)), []
    out.__cuda_array_interface__["stream"] = 55
    kernels.activate(x, "relu", out=out)
    assert (emulated.events[0], emulated.events[-1]) == ((0, "waits for 55"), (55, "waits for 0"))


@pytest.mark.usefixtures("_on_a_side_stream")
def test_launches_go_to_pytorchs_current_stream(emulated):
    x, emulated.events = Tensor(cupy.asarray(VALUES)), []
    kernels.loss("mse", predictions=x, labels=x)
    optim.SGD([optim.Parameter(x, Tensor(cupy.asarray(VALUES)))], lr=1).step()
    assert {handle for _, handle in emulated.events} == {77, "waits for 77", "waits for 0"}
    assert (emulated.events[0], emulated.events[-1]) == ((77, "waits for 0"), (0, "waits for 77"))
    assert not x.owner.get().any()
    assert emulated.stream == 0


@pytest.mark.usefixtures("_on_a_side_stream")
@pytest.mark.parametrize("handle", [77, 55], ids=["PyTorch's", "CuPy's"])
def test_a_call_goes_to_the_stream_that_is_being_captured(handle, emulated):
    x, stream = Tensor(cupy.asarray(VALUES)), cupy.cuda.Stream(ptr=handle)
    emulated.stream = 0 if handle == 77 else handle
    stream.begin_capture()
    kernels.activate(x, "relu", out=x)
    graph = stream.end_capture()
    np.testing.assert_array_equal(x.owner.get(), VALUES)
    graph.launch()
    np.testing.assert_array_equal(x.owner.get(), VALUES.clip(0))


def test_a_sparse_step_is_refused_before_it_keeps_states_that_the_capture_never_filled():
    with cupy.cuda.Stream(non_blocking=True) as stream:
        grad = kernels.RowSparse(np.array([1]), cupy.asarray(np.ones((1, 2))), (3, 2))
        opt = optim.AdaGrad([optim.Parameter(cupy.asarray(np.ones((3, 2))), grad)])
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
            opt.step()
        stream.end_capture()
    assert (opt.iteration, len(opt.state)) == (0, 0)


@pytest.mark.parametrize("on_the_host", [0, 1])
def test_an_optimisers_step_is_not_captured(on_the_host):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        places = [np.array] * on_the_host + [cupy.asarray]
        opt = optim.Adam([optim.Parameter(place(VALUES), place(VALUES)) for place in places])
        stream.begin_capture()
        with pytest.raises(RuntimeError, match=r"cannot be captured in a CUDA graph.*this step's number and rate"):
            opt.step()
        stream.end_capture()
    assert (opt.iteration, len(opt.state)) == (0, 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch on a GPU")
def test_pytorchs_tensors_on_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):  # compiling, in the first round, takes longer than the sleep
            x = torch.zeros(1 << 20, device="cuda")
            torch.cuda._sleep(10**8)  # a launch on any other stream would overtake the next line
            x += 2
            y = kernels.activate(kernels.activate(x, lambda v: v * v), lambda v: v + 1)
            kernels.activate(x, lambda v: v * v, out=x)
            assert x.eq(4).all()
            assert (y.get() == 5).all()


def test_a_stream_that_was_made_current_by_use_stays_so():
    before, own, other = cupy.cuda.get_current_stream(), cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream()
    x = foreign(cupy.asarray(VALUES))
    x.__cuda_array_interface__["stream"] = other.ptr
    own.use()
    try:
        kernels.activate(x, "relu")
        assert cupy.cuda.get_current_stream().ptr == own.ptr
    finally:
        before.use()


def test_narrow_weights_under_float32_activations_are_refused_by_name():
    x, w = cupy.asarray(np.ones((1, 2, 4), np.float32)), kernels.pack(cupy.asarray(np.ones((4, 4), np.float16)))
    with pytest.raises(TypeError, match=r"b must be float32 .* got float16"):
        kernels.matmul(x, w)
    w = kernels.pack(cupy.asarray(np.ones((16, 4), np.float16)))
    with pytest.raises(TypeError, match=r"w_ih must be float32 .* got float16"):
        kernels.lstm(x, w, w)


def test_several_threads_launch_at_once():
    def work(i):
        return kernels.elementwise(lambda x, a: x * a, cupy.asarray(VALUES), float(i)).get()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal([*pool.map(work, range(40))], np.arange(40)[:, None, None] * VALUES)


def test_a_missing_gpu_or_driver_is_named():
    code = "from hotloop import layers as L; L.MultiLayerNetwork([L.DenseLayer(2)], input_shape=(3,), device='cuda')"
    message = run_python(code, check=False, env={"CUDA_VISIBLE_DEVICES": ""}).stderr.splitlines()[-1]
    assert message.startswith("RuntimeError: running on a GPU needs an NVIDIA GPU with a driver for CUDA 13, but: cuda")
