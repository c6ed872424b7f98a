"""Every dtype, shape and layout, in torch and NumPy."""

import gc
import hashlib
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.tensors import LARGE, full, ramp, same, triangle

DTYPE_NAMES = "float64 float32 float16 bfloat16 complex128 complex64 int64 int32 int16 int8 uint8".split()  # noqa: SIM905
LAYOUTS = {
    "transposed": lambda rows: ramp(rows, 6).T,
    "every other": lambda rows: ramp(rows * 6)[::2],
    "offset": lambda rows: ramp(rows, 6)[1:],
    "column": lambda rows: ramp(rows, 6)[:, 2],
    "channels last": lambda rows: ramp(rows, 3, 2, 2).contiguous(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("dtype", DTYPE_NAMES)
def test_each_dtype_sums_in_both_libraries(kv, dtype):
    numpy_dtype = ml_dtypes.bfloat16 if dtype == "bfloat16" else np.dtype(dtype)
    for size in (5, LARGE):
        base = np.arange(size) % 19 * (1 + 2j if "complex" in dtype else 1)
        tensor = torch.from_numpy(base).to(getattr(torch, dtype))
        kv.init(size, tensor)
        same(kv.pull(size), tensor)
        same(kv.pushpull(size, tensor * (kv.rank + 1)), tensor * triangle(kv))
        array = kv.pushpull(size, base.astype(numpy_dtype), weight=2)
        assert array.dtype == numpy_dtype
        assert (array == (base * 2 * kv.num_workers).astype(numpy_dtype)).all()


def test_a_new_out_is_of_the_library_that_the_key_was_given(kv):
    kv.init(["array", "tensor"], [np.ones((2, 3)), full(1)])
    array, tensor = kv.pull(["array", "tensor"])
    assert (type(array), array.shape, array.dtype) == (np.ndarray, (2, 3), np.float64)
    assert type(tensor) is torch.Tensor


def test_integers_above_2_to_the_53_are_exact(kv):
    value = torch.tensor([2**53 + 1, -(2**58) - 3])
    same(kv.pushpull("w", [value, value], value.clone(), weight=3), value * 6 * kv.num_workers)


@pytest.mark.parametrize(("dtype", "big"), [(torch.float16, 2048), (torch.bfloat16, 256)])
def test_half_precision_accumulates_in_float32(kv, dtype, big):
    # In its own precision, big + 1 is big. Each rank in turn has the big term, so the order cannot hide it.
    terms = torch.eye(kv.num_workers) * (big - 1) + 1
    same(kv.pushpull("ranks", terms[kv.rank].to(dtype)), terms.sum(0).to(dtype))
    devices = [torch.tensor(term, dtype=dtype) for term in (big, 1, 1)]
    same(kv.pushpull("devices", devices, op="mean")[0], big + 2)
    largest = torch.tensor(60_000, dtype=dtype)
    same(kv.pushpull("mean", largest.clone(), op="mean", weight=64), largest)


def test_infinities_and_nan_are_values_like_any_other(kv):
    odd = torch.tensor([float("inf"), -float("inf"), float("nan")])
    same(kv.pushpull("w", odd.clone() if kv.rank == kv.num_workers - 1 else full(1)), odd)
    same(kv.pushpull("w", full(1)), kv.num_workers)


def test_all_workers_get_the_same_bytes(kv):
    value = torch.randn(LARGE, generator=torch.Generator().manual_seed(kv.rank))
    digest = hashlib.sha256(kv.pushpull("w", value, op="mean", weight=0.1 + kv.rank).numpy()).digest()
    assert set(kv.all_gather_object(digest)) == {digest}


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (1,), (2,), (1, 1, 1), (4096,), (4097,), (3, 8193)])
def test_any_shape_stays_intact(kv, shape):
    value = ramp(*shape) + 1
    kv.init("w", value)
    same(kv.pull("w"), value)
    kv.push("w", [value, value])
    same(kv.pull("w"), value * 2 * kv.num_workers)
    same(kv.broadcast("b", value + kv.rank, torch.empty(shape)), value)
    same(kv.all_reduce(value.clone()), value * kv.num_workers)
    same(torch.from_numpy(kv.pushpull("n", value.numpy().copy())), value * kv.num_workers)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_read_and_written_in_place(kv, layout):
    for rows in (5, 9001):
        expected = LAYOUTS[layout](rows).contiguous()
        value, out, dense = LAYOUTS[layout](rows), LAYOUTS[layout](rows).zero_(), torch.empty(expected.shape)
        strides, address = out.stride(), out.data_ptr()
        kv.init(rows, value)
        kv.pull(rows, [out, dense])
        same([out, dense], [expected, expected])
        assert (out.stride(), out.data_ptr()) == (strides, address)
        same(kv.pushpull(rows, value), expected * kv.num_workers)
        same(kv.pushpull(rows, [out, expected], dense), expected * 2 * kv.num_workers)


def test_writing_through_a_view_leaves_the_rest_alone(kv):
    memory = full(-1, 8)
    kv.init("w", ramp(4))
    kv.pull("w", memory[::2])
    assert memory.tolist() == [0, -1, 1, -1, 2, -1, 3, -1]


def test_an_expanded_tensor_can_be_pushed(kv):
    value = ramp(3).expand(4, 3)
    same(kv.pushpull("w", value, torch.empty(4, 3)), value * kv.num_workers)


def test_numpy_layouts(kv):
    base = np.arange(12.0).reshape(3, 4)
    frozen = base.copy()
    frozen.flags.writeable = False
    for value in (np.asfortranarray(base), base[::-1, ::-1].copy()[::-1, ::-1], frozen):
        out = np.zeros((4, 3)).T
        kv.pushpull("w", value, out)
        assert (out == base * kv.num_workers).all()
    assert kv.pushpull("scalar", np.float32(2), np.zeros((), np.float32)) == 2 * kv.num_workers


def test_a_pull_writes_into_a_parameter_and_autograd_notices(kv):
    parameter = torch.nn.Parameter(full(1))
    loss = (parameter * parameter).sum()
    kv.init("w", full(2))
    assert kv.pull("w", parameter) is parameter
    same(parameter.detach(), 2)
    assert parameter.is_leaf
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_work(kv):
    with torch.inference_mode():
        value = kv.pushpull("w", full(1))
    same(kv.pushpull("w", value), kv.num_workers**2)


def test_reducing_a_loss_keeps_nothing_of_its_graph(kv):
    weight, kept = torch.nn.Parameter(full(1)), []
    gc.disable()
    try:
        for _ in range(5):
            inputs = full(2)
            loss = (weight * inputs).sum()
            assert kv.all_reduce(loss, "mean").item() == 6
            kept += [weakref.ref(loss), weakref.ref(inputs)]
        # The background thread may still be looking at the last.
        assert [reference() for reference in kept[:-4]] == [None] * 6
    finally:
        gc.enable()


def test_a_conjugated_tensor_is_staged_as_one_on_an_accelerator_is(kv):
    for size in (3, LARGE):
        plain = torch.complex(ramp(size), ramp(size) + 1)
        value = plain.conj().resolve_conj().conj()
        assert value.is_conj()
        kv.init(size, value)
        outs = [torch.zeros_like(plain).conj(), torch.zeros_like(plain), np.zeros(size, np.complex64)]
        kv.pull(size, outs)
        same([outs[0].resolve_conj(), outs[1], torch.from_numpy(outs[2])], [plain] * 3)
        same(kv.pushpull(size, [value, plain], torch.empty_like(plain)), plain * 2 * kv.num_workers)
        same(kv.pushpull(size, value).resolve_conj(), plain * kv.num_workers)
