import collections

import numpy as np
import torch


class Box:
    """Registers any value."""

    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def assert_same(got, expected):
    """Equal in type and in every bit."""
    assert type(got) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (got.dtype, got.layout, got.requires_grad) == (
            expected.dtype,
            expected.layout,
            expected.requires_grad,
        )
        assert got.shape == expected.shape
        assert torch.equal(got.to_dense().to(torch.complex128), expected.to_dense().to(torch.complex128))
    elif isinstance(expected, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    elif isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
        assert getattr(got, "__dict__", None) == getattr(expected, "__dict__", None)
    elif isinstance(expected, list | tuple | collections.deque):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    else:
        assert got == expected if isinstance(expected, set | frozenset) else repr(got) == repr(expected)


def listing(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }
