"""The base module of the embedding tables: fetches rows from the servers and collects their gradients."""

import inspect
import logging
import os
import sys
from collections.abc import Callable, Collection, Sequence
from types import CodeType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from kvserver.errors import Mismatch
from kvserver.wire.dtypes import Array
from kvstore.checks import checked_count, checked_label
from kvstore.store import (
    HostCopy,
    KVStore,
    PushedRows,
    RowFetch,
    Rows,
    TableName,
    default_store,
    export_table,
    lowlevel,
    push_means,
    start_fetches,
    to_array,
    to_tensor,
    upload,
)
from kvstore.tables.lookups import Lookup, RowGradient, fetch_rows
from kvstore.tables.origin import claim
from kvstore.torch_internals import callers, internals

logger = logging.getLogger("kvstore")

_KEY = "weight"
# A table caches this many prefetched lookups, each for this many steps.
_PREFETCHES_MAX = 4
# The gradients of up to this many lookups are collected, and then added up at once.
_GRADIENTS_MAX = 16

_ZERO_GRAD, _REQUIRES_GRAD = nn.Module.zero_grad.__code__, nn.Module.requires_grad_.__code__
_CLIPPING_FILE = inspect.getfile(nn.utils.clip_grad)
# These write the tensors of a `state_dict()` and pickle nothing, so a `TableName` cannot stop them.
_SAVING_PACKAGES = {"accelerate", "huggingface_hub", "peft", "safetensors", "transformers"}
_SAVING_FUNCTIONS = {"save_model", "save_pretrained", "save_state", "save_torch_model"}


class Table(nn.Module):
    """What `Embedding` and `EmbeddingBag` share.

    A lookup fetches the distinct rows that it needs, and runs torch's own function on those. To autograd the
    table is `_placeholder`, an empty tensor that only says whether it is frozen. That is not a registered
    parameter, so wrappers and dense optimizers leave the table alone.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None,
        max_norm: float | None,
        weight: Tensor | None,
        device: Any,
        dtype: torch.dtype | None,
    ) -> None:
        """A subclass then calls `_create`."""
        super().__init__()
        if num_embeddings is not None:
            num_embeddings = checked_count("num_embeddings", num_embeddings)
        shape = (num_embeddings, checked_count("embedding_dim", embedding_dim))
        height = 2**63 if num_embeddings is None else num_embeddings
        if min(height, shape[1]) < 1:
            raise Mismatch(f"num_embeddings and embedding_dim must be at least 1, got {shape}")
        if padding_idx is not None and not -height <= padding_idx < height:
            raise Mismatch(f"padding_idx {padding_idx} is out of range: there are {height} rows")
        if max_norm is not None:
            raise Mismatch(
                "max_norm is not supported: it makes each lookup write to the table, and only a step may "
                "change what all workers share. Normalise the lookup's result instead."
            )
        if weight is not None and weight.shape != shape:
            raise Mismatch(f"the weight has shape {tuple(weight.shape)}, but the table has shape {shape}")
        self._like = torch.empty(0, device=device, dtype=dtype) if weight is None else weight.new_empty(0)
        """Has the device and the dtype of a lookup's result."""
        if not self._like.is_floating_point():
            raise Mismatch(f"dtype must be a floating-point type, not {self._like.dtype}")
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = padding_idx % num_embeddings if padding_idx and num_embeddings else padding_idx
        # The servers draw the padding row like any other. It is never pushed, so we can read it as zeros.
        self._blank_row = self.padding_idx if weight is None else None
        self._placeholder = torch.empty(0, device="cpu", requires_grad=True)
        self._gradients: list[RowGradient] = []
        self._summed: PushedRows | None = None
        self._prefetched: list[Lookup] = []
        self._has_optimizer = self._warned = False
        self._is_saved_apart = False
        """Set by a caller of `state_dict()` that saves the rows itself."""

    def _create(
        self, weight: Tensor | None, kv: KVStore | None, name: str | None, seed: int | None, **options: Any
    ) -> None:
        """Make the table on the servers. The `options` are those of `init_table`."""
        kv = default_store() if kv is None else kv
        self.name = lowlevel.numbered(kv, "table" if name is None else checked_label("table", name))
        self._store = kv.scope(self.name)
        if name is None:
            claim(self._store, _KEY, self.name)
        if weight is None:
            # From torch's generator, so that `torch.manual_seed` determines it and two tables differ.
            seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
            shape = self.num_embeddings, self.embedding_dim
            self._store.init_table(_KEY, shape, self._like.dtype, seed=seed, **options)
        elif (options["min_count"], options["max_rows"], options["expire_after_steps"]) != (1, None, None):
            raise Mismatch(
                "min_count, max_rows and expire_after_steps need a hashed table, which has no _weight"
            )
        else:
            self._store.init(_KEY, weight.detach(), sparse=True)
        self._table_key = lowlevel.table(self._store, _KEY)

    @property
    def grad(self) -> Tensor | Rows | None:
        """This worker's gradient since the last step, on the CPU: a sparse tensor or, if hashed, `Rows`."""
        if (gradient := self._gradient()) is None:
            return None
        return self._as_sparse(Rows(to_tensor(gradient.ids), to_tensor(gradient.rows)))

    def num_rows(self) -> int:
        """How many rows the table has after this worker's last step. One worker may call it alone."""
        return self._store.num_rows(_KEY)

    def read_rows(self, ids: Any) -> Tensor:
        """The rows `ids` after this worker's last step, of shape `(*ids.shape, embedding_dim)`.

        `ids` is a tensor, an array, a list or a range. The result is on the CPU, in the servers' dtype.
        One worker may call it alone.
        """
        ids = self._table_key.checked(ids)
        rows: Tensor = self._store.read_rows(_KEY, ids)
        if self._blank_row is not None:
            rows[torch.as_tensor(ids == self._blank_row, device="cpu")] = 0
        return rows

    def prefetch(self, ids: Tensor) -> None:
        """Start the lookup of ids that a later forward pass will get. It changes no result.

        Rows that a step changes in the meantime are fetched again. The last 4 are cached, for 4 steps.
        """
        prefetch([self], [ids])

    def export(self, path: str | os.PathLike[str], since: int | str | os.PathLike[str] | None = None) -> int:
        """Write the table, after this worker's last step, to a safetensors file. One worker calls it.

        The file has "ids", their "rows", and the ids that were "dropped". Returns a number for `since`.

        Args:
            since: an earlier export's number or file. Only what has changed since then is written.
        """
        return export_table(self._table_key, path, since, self._blank_row)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        """Freeze or unfreeze the table."""
        self._placeholder.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._gradients, self._summed = [], None

    def mean_grad(self) -> Tensor | Rows | None:
        """The mean of all workers' `grad`, or None if the table is frozen. All workers call it together."""
        if not self._placeholder.requires_grad:
            return None
        spec, store = self._table_key.key.spec, self._store.scope("gradient", checkpoint=False)
        wide = "float64" if spec.dtype == "float64" else "float32"
        store.init_table(_KEY, (None, self.embedding_dim), wide, std=0, expire_after_steps=1)
        own = self._gradient()
        return self._as_sparse(store.pushpull(_KEY, own and Rows(*own[:2]), Rows(None, None), op="mean"))

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """Make a parent's `zero_grad` and `requires_grad_` reach the table, and refuse torch's clipping.

        They all walk `parameters()`, which calls this. The table cannot be a parameter, or every optimizer
        would update it, so this method inspects its caller instead.
        """
        if not torch.compiler.is_compiling():
            caller = sys._getframe(1)
            while _is_walk(caller.f_code) and caller.f_back is not None:
                caller = caller.f_back
            if caller.f_code is _ZERO_GRAD:
                self.zero_grad()
            elif caller.f_code is _REQUIRES_GRAD:
                self.requires_grad_(caller.f_locals["requires_grad"])
            elif caller.f_code.co_filename == _CLIPPING_FILE and self._placeholder.requires_grad:
                raise RuntimeError(
                    f"torch's clipping would leave out the table {self.name!r}, which is not among the "
                    "parameters. Call model.clip_grad_norm_(max_norm) on the "
                    "kvstore.DistributedDataParallel. To clip the parameters alone, pass them as a list."
                )
        return super().named_modules(*args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._is_saved_apart:
            return
        if (saver := _saver_of_state_dict()) is not None:
            raise TypeError(
                f"{saver}() would leave out the table {self.name!r}, whose rows are on the servers. Save the "
                "whole model with kv.save_checkpoint(path), or with save_state() of kvstore's Accelerator. "
                "Or save the table with its export(path), and the rest from dict(model.state_dict())."
            )
        if (notes := internals.layer_metadata(destination).get(prefix[:-1])) is not None:
            notes["table"] = TableName(self.name)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *rest: Any) -> None:
        self._check_place(prefix[:-1], local_metadata.get("table", self.name))
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)

    def _check_place(self, path: str, saved_name: str) -> None:
        if saved_name != self.name:
            raise Mismatch(
                f"the table at {path!r} is {self.name!r}, but was {str(saved_name)!r} when it was saved, so "
                "it would get another table's rows. Build the tables in the same order, or give each a "
                "name=."
            )

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}, name={self.name!r}"

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                f"kvstore.{type(self).__name__} has no weight, since its table is on the servers. Read it "
                "with read_rows(ids), and give it first values with std= or from_pretrained()."
            )
        return super().__getattr__(name)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"{self.name!r} cannot be copied or pickled, since its rows are on the servers. "
            "Save them with kv.save_checkpoint(), or export them with export(path)."
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._like = fn(self._like)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _flat(self, ids: Tensor) -> Tensor:
        if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
            kind = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
            raise Mismatch(f"{self.name!r} takes a tensor of int64 or int32 ids, not {kind}")
        return ids.values() if ids.is_nested else ids

    def _lookup_of(self, flat: Tensor) -> Lookup:
        for place, lookup in enumerate(self._prefetched):
            if lookup.ids.dtype == flat.dtype and torch.equal(lookup.ids, flat):
                return self._prefetched.pop(place)
        distinct, places, counts = flat.unique(return_inverse=True, return_counts=True)
        fetch = RowFetch(self._table_key, to_array(distinct.long()))
        return Lookup(flat, places.to(flat.dtype), to_array(counts), fetch)

    def _rows_of(self, fetch: RowFetch) -> Array:
        rows = fetch.rows()
        if (place := _place_of(self._blank_row, fetch.ids)) is not None:
            rows[place] = 0
        return rows

    def _add_gradient(self, gradient: RowGradient) -> None:
        if not (self._has_optimizer or self._warned):
            self._warned = True
            logger.warning(
                "%r has a gradient, but no TableOptimizer that would train it: it is not among "
                "model.parameters(). Give it one, or freeze it with requires_grad_(False).",
                self.name,
            )
        self._gradients.append(gradient)
        if len(self._gradients) > _GRADIENTS_MAX:
            self._gradient()

    def _gradient(self) -> PushedRows | None:
        """Add up the gradients of all lookups since the last step."""
        parts = [] if self._summed is None else [self._summed]
        parts += [one.wait(self.padding_idx) for one in self._gradients]
        if len(parts) > 1:
            parts = [PushedRows.summed(*map(np.concatenate, zip(*parts, strict=True)))]
        self._gradients, self._summed = [], parts[0] if parts else None
        return self._summed

    def _as_sparse(self, rows: Rows) -> Tensor | Rows:
        """The result shares the memory of `rows`."""
        if self.num_embeddings is None:
            return rows
        shape = self.num_embeddings, self.embedding_dim
        return torch.sparse_coo_tensor(
            rows.indices(), rows.values(), shape, device="cpu", is_coalesced=True, check_invariants=False
        )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def look_up(tables: Sequence[Table], ids: Sequence[Tensor]) -> list[tuple[Tensor, Tensor, int | None]]:
    """Fetch the rows for each table's ids. Return the ids, weight and padding index to use instead."""
    if torch.is_grad_enabled():
        for table in tables:
            lowlevel.job(table._store).steps.begin()
    lookups = _lookups(list(zip(tables, ids, strict=True)))
    found = []
    for table, own, lookup, rows in zip(tables, ids, lookups, fetch_rows(tables, lookups), strict=True):
        places = upload(lookup.places, table._like)
        if own.is_nested:
            bounds = own.offsets(), own.lengths()  # type: ignore[attr-defined]
            offsets, lengths = (one if one is None else upload(one, places) for one in bounds)
            places = torch.nested.nested_tensor_from_jagged(places, offsets, lengths)
        found.append((places, rows.to(table._like), _place_of(table.padding_idx, lookup.fetch.ids)))
    return found


@torch.compiler.disable  # type: ignore[untyped-decorator]
def prefetch(tables: Sequence[Table], ids: Sequence[Tensor]) -> None:
    # A worker that has just entered an elastic job cannot read until its first step begins.
    asked = [
        (table, own) for table, own in zip(tables, ids, strict=True) if not lowlevel.job(table._store).is_solo
    ]
    lookups = _lookups(asked)
    for (table, _), lookup in zip(asked, lookups, strict=True):
        table._prefetched = [*table._prefetched, lookup._replace(ids=lookup.ids.clone())][-_PREFETCHES_MAX:]
    start_fetches([lookup.fetch for lookup in lookups])


def _lookups(asked: Sequence[tuple[Table, Tensor]]) -> list[Lookup]:
    """Ids on a GPU cost one wait for it, however many tables there are."""
    on_host = HostCopy([table._flat(ids) for table, ids in asked]).wait()
    return [table._lookup_of(ids) for (table, _), ids in zip(asked, on_host, strict=True)]


def push_gradients(tables: Collection[Table]) -> None:
    """Push each table's gradient, and fetch the prefetched rows that this step changes again."""
    # Push even without a gradient, as other workers may have one.
    push_means([(table._table_key, table._gradient()) for table in tables])
    for table in tables:
        table._prefetched = [
            one._replace(steps=one.steps + 1) for one in table._prefetched if one.steps < _PREFETCHES_MAX
        ]
    start_fetches([lookup.fetch for table in tables for lookup in table._prefetched])
    # Clear them here: a script that clears only its dense optimizer would otherwise push them at every step.
    for table in tables:
        table.zero_grad()


def _is_walk(code: CodeType) -> bool:
    """Whether this is one of the generators with which torch lists a module's members."""
    return code.co_filename == _ZERO_GRAD.co_filename and bool(code.co_flags & inspect.CO_GENERATOR)


def _saver_of_state_dict() -> str | None:
    """The library function that has asked for the running `state_dict()` in order to write it to a file."""
    for frame in callers(sys._getframe(2)):
        package, function = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name
        if package in _SAVING_PACKAGES:
            if function in _SAVING_FUNCTIONS:
                return function
        elif package != "torch" and not function.endswith("state_dict"):
            break
    return None


def _place_of(row: int | None, ids: Array) -> int | None:
    if row is None:
        return None
    place = int(ids.searchsorted(row))
    return place if place < len(ids) and ids[place] == row else None
