"""The base module of the embedding tables: fetches rows from the servers and collects their gradients."""

from __future__ import annotations

import inspect
import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from kvserver.errors import Mismatch
from kvstore.checks import checked_label
from kvstore.store import KVStore, TableName, default_store

logger = logging.getLogger("kvstore")

_KEY = "weight"

_WALKS = {
    inspect.unwrap(getattr(nn.Module, name)).__code__
    for name in ("named_modules", "_named_members", "named_parameters", "parameters")
}
_ZERO_GRAD, _REQUIRES_GRAD = nn.Module.zero_grad.__code__, nn.Module.requires_grad_.__code__
_CLIPPING_FILE = inspect.getfile(nn.utils.clip_grad)


class Table(nn.Module):
    """What `Embedding` and `EmbeddingBag` share.

    A lookup fetches the distinct rows that it needs, and runs torch's own function on those. To autograd the
    table is `_stand_in`, a sparse tensor of its shape with no values, whose `.grad` collects the touched
    rows. It is not a registered parameter, so wrappers and dense optimizers leave the table alone.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None,
        max_norm: float | None,
        weight: Tensor | None,
        device: Any,
        dtype: torch.dtype | None,
        kv: KVStore | None,
        name: str | None,
        seed: int | None,
        std: float,
    ) -> None:
        super().__init__()
        shape = (num_embeddings, embedding_dim)
        self._like = torch.empty(0, device=device, dtype=dtype) if weight is None else weight.new_empty(0)
        """Has the device and the dtype of a lookup's result."""
        _check_arguments(shape, padding_idx, max_norm, weight, self._like.dtype)
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        kv = default_store() if kv is None else kv
        self.name = kv._numbered("table" if name is None else checked_label("table", name))
        self._store = kv.scope(self.name)
        if weight is None:
            # From torch's generator, so that `torch.manual_seed` determines it and two tables differ.
            seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
            self._store.init_table(_KEY, shape, self._like.dtype, seed=seed, std=std)
        else:
            self._store.init(_KEY, weight.detach(), sparse=True)
        # The servers draw the padding row like any other. It is never pushed, so we can read it as zeros.
        self._blank_row = self.padding_idx if weight is None else None
        self._stored_dtype = self._like.dtype
        # Gradients in half precision add up in float32.
        wide = torch.promote_types(self._stored_dtype, torch.float32)
        no_rows = torch.empty(0, embedding_dim, dtype=wide, device="cpu")
        no_ids = torch.empty(0, dtype=torch.int64, device="cpu")
        self._stand_in = _sparse(no_ids, no_rows, shape).requires_grad_()
        self._has_optimizer = self._warned = False

    @property
    def grad(self) -> Tensor | None:
        """This worker's gradient since the last step, as a sparse tensor on the CPU."""
        return self._stand_in.grad

    def read_rows(self, ids: Any) -> Tensor:
        """The rows `ids` after this worker's last step, of shape `(*ids.shape, embedding_dim)`.

        `ids` is a tensor, an array, a list or a range. The result is on the CPU, in the servers' dtype.
        One worker may call it alone.
        """
        ids = torch.as_tensor(ids, device="cpu")
        distinct, places = ids.unique(return_inverse=True)
        return self._fetch(distinct)[places]

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        """Freeze or unfreeze the table."""
        self._stand_in.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._stand_in.grad = None

    def mean_grad(self) -> Tensor | None:
        """The mean of all workers' `grad`, or None if the table is frozen. All workers call it together."""
        if not self._stand_in.requires_grad:
            return None
        mean = torch.empty_like(self._stand_in)
        self._store.scope("gradient", checkpoint=False).pushpull(_KEY, self.grad, mean, op="mean")
        return mean

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """Make a parent module's `zero_grad` and `requires_grad_` reach the table, and refuse torch's
        clipping.

        They all walk `parameters()`, which calls this. The table cannot be a parameter, or every optimizer
        would update it, so this method inspects its caller instead.
        """
        if not torch.compiler.is_compiling():
            caller = sys._getframe(1)
            while caller.f_code in _WALKS and caller.f_back is not None:
                caller = caller.f_back
            if caller.f_code is _ZERO_GRAD:
                self.zero_grad()
            elif caller.f_code is _REQUIRES_GRAD:
                self.requires_grad_(caller.f_locals["requires_grad"])
            elif caller.f_code.co_filename == _CLIPPING_FILE and self._stand_in.requires_grad:
                raise RuntimeError(
                    f"torch's clipping would leave out the table {self.name!r}, which is not among the "
                    "parameters. Call model.clip_grad_norm_(max_norm) on the "
                    "kvstore.DistributedDataParallel. To clip the parameters alone, pass them as a list."
                )
        return super().named_modules(*args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["table"] = TableName(self.name)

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
            "Save them with kv.save_checkpoint(), or export them with read_rows(ids)."
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._like = fn(self._like)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _look_up(self, ids: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """Fetch the rows for `ids`. Return ids, weight and padding index for a lookup in just those rows."""
        if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
            kind = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
            raise Mismatch(f"{self.name!r} takes a tensor of int64 or int32 ids, not {kind}")
        if torch.is_grad_enabled():
            self._store._session.steps.begin()
        distinct, places = (ids.values() if ids.is_nested else ids).unique(return_inverse=True)
        distinct, places = distinct.to("cpu", torch.int64), places.to(ids.dtype)
        if ids.is_nested:
            places = torch.nested.nested_tensor_from_jagged(places, ids.offsets(), ids.lengths())  # type: ignore[attr-defined]
        rows = _Rows.apply(self._stand_in, self, distinct).to(self._like)  # type: ignore[no-untyped-call]
        return places, rows, _place_of(self.padding_idx, distinct)

    def _fetch(self, ids: Tensor) -> Tensor:
        """`ids` must be sorted and distinct."""
        rows: Tensor = self._store.row_sparse_pull(_KEY, row_ids=ids).values().cpu()
        if (place := _place_of(self._blank_row, ids)) is not None:
            rows[place] = 0
        return rows

    def _gradient(self, ids: Tensor, rows: Tensor) -> Tensor:
        if not (self._has_optimizer or self._warned):
            self._warned = True
            logger.warning(
                "%r has a gradient, but no TableOptimizer that would train it: it is not among "
                "model.parameters(). Give it one, or freeze it with requires_grad_(False).",
                self.name,
            )
        if self.padding_idx is not None:
            kept = ids != self.padding_idx
            ids, rows = ids[kept], rows[kept]
        return _sparse(ids, rows, (self.num_embeddings, self.embedding_dim))

    def _set_optimizer(self, optimizer: str, settings: Mapping[str, Any]) -> None:
        self._store.set_optimizer(optimizer, **settings)
        self._has_optimizer = True

    def _push(self) -> None:
        # Push even without a gradient, as other workers may have one.
        self._store.push(_KEY, None if self.grad is None else self.grad.to(self._stored_dtype), op="mean")
        # Clear it here: a script that clears only its dense optimizer would otherwise push it at every step.
        self.zero_grad()


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, table: Table, ids: Tensor) -> Tensor:
        ctx.table, ctx.ids = table, ids
        return table._fetch(ids).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.table._gradient(ctx.ids, gradient.detach()), None, None


def _sparse(ids: Tensor, rows: Tensor, shape: tuple[int, int]) -> Tensor:
    return torch.sparse_coo_tensor(
        ids[None], rows, shape, device="cpu", is_coalesced=True, check_invariants=False
    )


def _place_of(row: int | None, ids: Tensor) -> int | None:
    if row is None:
        return None
    place = int(torch.searchsorted(ids, row))
    return place if place < len(ids) and ids[place] == row else None


def _check_arguments(
    shape: tuple[int, int],
    padding_idx: int | None,
    max_norm: float | None,
    weight: Tensor | None,
    dtype: torch.dtype,
) -> None:
    if min(shape) < 1:
        raise Mismatch(f"num_embeddings and embedding_dim must be at least 1, got {shape}")
    if padding_idx is not None and not -shape[0] <= padding_idx < shape[0]:
        raise Mismatch(f"padding_idx {padding_idx} is out of range: there are {shape[0]} rows")
    if max_norm is not None:
        raise Mismatch(
            "max_norm is not supported: it makes each lookup write to the table, and only a step may change "
            "what all workers share. Normalise the lookup's result instead."
        )
    if weight is not None and weight.shape != shape:
        raise Mismatch(f"the weight has shape {tuple(weight.shape)}, but the table has shape {shape}")
    if not dtype.is_floating_point:
        raise Mismatch(f"dtype must be a floating-point type, not {dtype}")
