"""Checks that all workers built the same model, and that it gains no parameters after wrapping."""

import hashlib
import itertools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from kvserver.errors import Mismatch
from kvstore.store import KVStore
from kvstore.torch_internals import internals
from kvstore.training.shards.fsdp import FullySharded
from kvstore.training.shards.tensors import is_sharded

_ITEMS_PER_MESSAGE = 100  # Object calls carry only small data.


def check_same_model(kv: KVStore, parameters: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> None:
    """Raise `Mismatch` on every rank, naming the first difference, unless all built the same model."""
    lines = [_describe("parameter", name, tensor) for name, tensor in parameters.items()]
    lines += [_describe("buffer", name, tensor) for name, tensor in buffers.items()]
    digests = kv.all_gather_object(hashlib.sha256("\n".join(lines).encode()).hexdigest())
    first = next(rank for rank, digest in enumerate(digests) if digest is not None)
    other = next((rank for rank, digest in enumerate(digests) if digest not in (None, digests[first])), None)
    if other is None:
        return
    lists = gather_lists(kv, lines if kv.rank in (first, other) else [])
    for expected, found in itertools.zip_longest(lists[first], lists[other], fillvalue="nothing more"):
        if expected != found:
            raise Mismatch(
                f"the models differ: rank {first} has {expected} where rank {other} has {found}. "
                "Build the same model on every rank."
            )


def gather_lists(kv: KVStore, items: list[Any]) -> list[list[Any]]:
    """Like `all_gather_object`, for lists of any length. A lost worker's list may be incomplete."""
    lists: list[list[Any]] = [[] for _ in range(kv.num_workers)]
    for start in itertools.count(0, _ITEMS_PER_MESSAGE):
        pages = [page or [] for page in kv.all_gather_object(items[start : start + _ITEMS_PER_MESSAGE])]
        for own, page in zip(lists, pages, strict=True):
            own += page
        if all(len(page) < _ITEMS_PER_MESSAGE for page in pages):
            break
    return lists


def _describe(kind: str, name: str, tensor: Tensor) -> str:
    text = f"{kind} {name!r} of shape {tuple(tensor.shape)} and {tensor.dtype}"
    if is_sharded(tensor):
        text += f", placed as {getattr(tensor, 'placements', ())}"
    if kind == "parameter" and not tensor.is_contiguous():
        text += f", stored in the order {tensor.dim_order()}"
    return text if kind == "buffer" or tensor.requires_grad else f"{text}, frozen"


class Members:
    """A model's parameters and modules. Walking the model for them at every step would be slow."""

    def __init__(self, module: nn.Module, fsdp: FullySharded) -> None:
        self._module = module
        self._records = fsdp.records
        self._known = set(module.parameters())
        self._walk()

    def current(self) -> tuple[list[nn.Parameter], dict[type, list[nn.Module]]]:
        """The parameters, and the modules by their class."""
        if self._ids() != self._expected_ids:
            self._walk()
        return self._parameters, self._modules

    def new_parameters(self) -> list[tuple[str, nn.Parameter]]:
        """Those that were added or replaced after wrapping, with their names."""
        self.current()
        return self._new

    def _walk(self) -> None:
        named = dict(self._module.named_parameters())
        named |= {name: record.sharded_param for name, record in self._records.items()}
        self._parameters = list(named.values())
        self._new = [(name, one) for name, one in named.items() if one not in self._known]
        self._modules: dict[type, list[nn.Module]] = {}
        for module in self._module.modules():
            self._modules.setdefault(type(module), []).append(module)
        watched = slice(bool(self._records), None)  # FSDP swaps the modules' parameters all the time.
        self._tables = [table for m in self._module.modules() for table in internals.own_members(m)[watched]]
        self._expected_ids = self._ids()

    def _ids(self) -> list[int]:
        ids = [id(member) for table in self._tables for member in table.values()]
        return ids + [id(record.sharded_param) for record in self._records.values()] if self._records else ids


def with_sparse_gradients(module: nn.Module) -> set[str]:
    """The weights of sparse embeddings. One that is tied to another kind of layer gets a dense gradient."""
    dense = {
        id(parameter)
        for child in module.modules()
        for name, parameter in child.named_parameters(recurse=False)
        if not (name == "weight" and isinstance(child, (nn.Embedding, nn.EmbeddingBag)) and child.sparse)
    }
    return {name for name, parameter in module.named_parameters() if id(parameter) not in dense}


def embedding_weights(module: nn.Module) -> set[str]:
    """The parameters in which an embedding looks rows up, whether or not another layer uses them too."""
    weights = {
        id(dict(child.named_parameters(recurse=False)).get("weight"))
        for child in module.modules()
        if isinstance(child, (nn.Embedding, nn.EmbeddingBag))
    }
    return {
        name
        for name, parameter in module.named_parameters()
        if id(parameter) in weights
        and type(parameter.data) is Tensor
        and parameter.is_floating_point()
        and parameter.is_contiguous()
        and parameter.dim() == 2
    }
