"""`KVStore`: the calls that users make."""

import os
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any

from kvserver.errors import Mismatch
from kvserver.observe.stats import Stats
from kvserver.wire.compression import checked_compression
from kvserver.wire.control import Scope, Spec
from kvserver.wire.data import Op
from kvserver.wire.payloads import SEED
from kvstore.checks import checked_count, checked_dtype, checked_label, checked_weight
from kvstore.connection.local_engine import LocalEngine
from kvstore.ops.arguments import checked_name, checked_op, key_arguments
from kvstore.ops.calls import Calls
from kvstore.ops.collectives import Collectives
from kvstore.state import optimizer_state, transfer
from kvstore.state.checkpoint import load, save
from kvstore.state.registry import Stateful
from kvstore.store.session import Session

Keys = int | str | Sequence[int | str]
Priorities = float | Sequence[float]


class KVStore:
    """A worker's view of the job's tensors. `kvstore.create` makes one.

    A key is an `int` or a `str`, and a value a torch tensor or a NumPy array. Wherever a key goes, a list of
    keys may go, with a list of values and outs and one priority or a list. A value may itself be a list, one
    tensor for each device, which is summed before it leaves; each tensor of such an out is filled.

    Larger priorities go first. Calls block unless `async_op=True`, which returns a `Handle` and borrows the
    tensors until that is completed. Any thread may call.
    """

    OPTIMIZER = "optimizer"

    def __init__(
        self, session: Session, type: str, scope: Scope = (), *, closes_session: bool = False
    ) -> None:
        self._session = session
        self._engine = session.engine
        self._steps = session.steps
        self._type = type
        self._scope = scope
        self._keys = session.scopes[scope]
        self._calls = Calls(self._engine, scope, self._keys)
        self._collectives = Collectives(session.scopes, scope)
        self._closes_session = closes_session
        if closes_session:
            session.add_store()

    @property
    def rank(self) -> int:
        return self._engine.worker.rank

    @property
    def local_rank(self) -> int:
        """This worker's place among those of its host."""
        return self._engine.worker.roster.local_rank

    @property
    def num_workers(self) -> int:
        return len(self._engine.worker.roster.members)

    @property
    def is_main(self) -> bool:
        return self.rank == 0 and not self._steps.withdrawn

    @property
    def elastic(self) -> bool:
        """Whether the job goes on without lost workers, and takes newcomers."""
        return self._engine.worker.elastic

    @property
    def joined_late(self) -> bool:
        """Whether the job was already running when this worker came."""
        start = self._engine.worker.start
        return start is not None and start.late

    @property
    def generation(self) -> int:
        """How often the set of workers has changed."""
        return self._engine.worker.roster.generation

    @property
    def step(self) -> int:
        """The steps that the job has finished, also before its checkpoint or this worker's entry."""
        return self._engine.step

    @property
    def type(self) -> str:
        return self._type

    @property
    def gradient_compression(self) -> dict[str, Any] | None:
        """This scope's setting, in the form that `set_gradient_compression` takes."""
        return self._keys.rules.compression.as_dict()

    @staticmethod
    def is_capable(capability: str) -> bool:
        """As in MXNet: whether the store can run an "optimizer", which is all that can be asked."""
        if str(capability).strip().lower() != KVStore.OPTIMIZER:
            raise Mismatch(f'unknown capability {capability!r}. The only one is "optimizer".')
        return True

    def init(self, key: Keys, value: Any, sparse: bool = False) -> None:
        """Give a key rank 0's value, and return once that is stored. A key that exists keeps its value.

        A `sparse` key is a table, whose rows can be pushed and pulled by themselves.
        """
        self._keys.init(key_arguments(key, value, None, 0), bool(sparse))

    def init_table(
        self, key: int | str, shape: Sequence[int], dtype: Any = "float32", *, seed: int = 0, std: float = 1.0
    ) -> None:
        """As `init` with `sparse=True`, but the servers draw the values, so no worker ever holds the table.

        They are normal with deviation `std`, and depend on rank 0's `seed` and the row's length alone.
        """
        lengths = tuple(checked_count("a table's length", length) for length in shape)
        spec = Spec(checked_name(key), checked_dtype(dtype), lengths, sparse=True)
        self._keys.create(
            [spec], {spec.name: SEED.pack(checked_count("seed", seed), checked_weight(std, "std"))}
        )

    def broadcast(
        self, key: Keys, value: Any, out: Any, priority: Priorities = 0, *, async_op: bool = False
    ) -> Any:
        """Store rank 0's value and fill every worker's `out` with it. All workers call it. Returns `out`."""
        rows = key_arguments(key, value, out, priority)
        if self.is_main and any(one is None for one in rows.values):
            raise Mismatch(f"broadcast of key {key!r:.80}: rank 0 must pass a value")
        return self._calls.exchange(rows, value if out is None else out, Op.BROADCAST, 1.0, async_op)

    def push(
        self,
        key: Keys,
        value: Any,
        priority: Priorities = 0,
        *,
        op: str = "sum",
        weight: float = 1,
        async_op: bool = False,
    ) -> Any:
        """Contribute to the key's next round. Returns once `value` may be overwritten, and never changes it.

        When every worker has pushed, the key becomes Σ weight · value, divided by Σ weight if `op` is
        "mean". A value of None counts as zeros, and a weight of 0 abstains.
        """
        rows = key_arguments(key, value, None, priority)
        checked = checked_op(op, Op.SUM, Op.MEAN), checked_weight(weight)
        self._steps.require_entry()
        return self._calls.push(rows, *checked, async_op)

    def pull(
        self,
        key: Keys,
        out: Any = None,
        priority: Priorities = 0,
        ignore_sparse: bool = True,
        *,
        async_op: bool = False,
    ) -> Any:
        """Fill `out`, or a new tensor, with the outcome of this worker's latest push, and return it.

        As in MXNet, a sparse `out` is left as it is, or with `ignore_sparse=False` gets all rows.
        """
        rows = key_arguments(key, None, out, priority)
        self._keys.look_up(rows)
        return self._calls.pull(rows, out, bool(ignore_sparse), async_op)

    def pushpull(
        self,
        key: Keys,
        value: Any,
        out: Any = None,
        priority: Priorities = 0,
        *,
        op: str = "sum",
        weight: float = 1,
        async_op: bool = False,
    ) -> Any:
        """`push`, then `pull` into `out` or else in place, and return the result.

        Without an optimizer the key may be new. A sparse `out` gets the rows that the round touched.
        """
        rows = key_arguments(key, value, out, priority)
        checked = checked_op(op, Op.SUM, Op.MEAN), checked_weight(weight)
        self._steps.require_entry()
        if self._keys.rules.optimizes:
            self._keys.look_up(rows)
        return self._calls.exchange(rows, value if out is None else out, *checked, async_op)

    def row_sparse_pull(
        self,
        key: Keys,
        out: Any = None,
        priority: Priorities = 0,
        row_ids: Any = None,
        *,
        async_op: bool = False,
    ) -> Any:
        """Pull some rows of a sparse key, each once. For a list of keys, `row_ids` is a list too.

        A dense `out` has its other rows zeroed. Without `out`, the result is a sparse COO tensor.
        """
        return self._calls.pull_rows(key_arguments(key, None, out, priority), out, row_ids, async_op)

    def set_optimizer(self, optimizer: Any, **settings: Any) -> None:
        """From the next push on, have the servers treat this scope's sums as gradients. All workers call it.

        `optimizer` is "sgd", "adam", "adamw", "adagrad" or "rmsprop", an instance of torch's class, or None.
        The settings are torch's, and `rescale_grad` and `clip_gradient` (by value).
        """
        self._keys.rules.set_optimizer(optimizer, settings)

    def set_hyperparameters(self, keys: Keys | None = None, **settings: Any) -> None:
        """Change the optimizer's settings for this worker's later pushes of `keys`, or of all keys."""
        names = None if keys is None else key_arguments(keys, None, None, 0).names
        self._keys.rules.change(names, settings)

    def set_gradient_compression(self, compression_params: Mapping[str, Any] | None) -> None:
        """From the next push on, compress this scope's pushes and the sums that return. All workers call it.

        The "type" is "2bit" with a "threshold", "1bit", "qbit" with 2, 4 or 8 "bits", "fp16", "bf16" or
        "none". What a push loses is added to the next one. It applies to dense keys of real floats, and to
        the gradients of models that are wrapped on this store, before or afterwards.
        """
        self._engine.check()
        self._keys.rules.set_compression(checked_compression(compression_params))

    def get_optimizer_state(self, key: int | str) -> dict[str, Any]:
        """The servers' optimizer state for a key after this worker's pushes, as torch keeps a parameter's.

        It has "step" and tensors of the key's shape, or is empty before the first step. For half precision
        they are float32, and "master" is the value in that precision. One worker may ask alone.
        """
        return optimizer_state.get(self._engine, self._keys.key(key))

    def set_optimizer_state(self, key: int | str, state: Mapping[str, Any]) -> None:
        """Replace a key's optimizer state by rank 0's, and leave its value alone. All workers call it."""
        self._set_optimizer_state_lazily(key, lambda: state)

    def set_updater(self, updater: Callable[[Any, Any, Any], object]) -> None:
        """In a store of this process alone: update this scope's keys by `updater(key, gradient, weight)`.

        It gets torch tensors, changes `weight` in place, and must not call the store.
        """
        if not isinstance(self._engine, LocalEngine):
            raise Mismatch("no code is ever sent to a server. Start it with `--updater module:function`.")
        if not callable(updater):
            raise Mismatch(f"an updater is a function, not a {type(updater).__name__}")
        self._engine.updates.updaters[self._scope] = updater
        self._keys.rules.use_updater()

    def all_reduce(self, value: Any, op: str = "sum", *, async_op: bool = False) -> Any:
        """Replace `value` by the "sum", "mean", "max" or "min" over all workers, ahead of other transfers.

        Calls are matched by their order within the scope.
        """
        handle = self._collectives.all_reduce(value, op)
        return handle if async_op else handle.wait()

    def all_gather_object(self, obj: Any) -> list[Any]:
        """Return every worker's `obj`, which must be small, plain data: by rank, and None for a lost one."""
        objects = self._collectives.all_gather_object(obj)
        return [objects.get(rank) for rank in range(self.num_workers)]

    def broadcast_object(self, obj: Any = None) -> Any:
        """Return rank 0's `obj`, which must be small, plain data."""
        return self._collectives.broadcast(obj)

    def barrier(self, *, drop_after: float | None = None) -> None:
        """Wait until all workers have got here, and their earlier pushes have reached the servers.

        An elastic job drops those who have not within `drop_after` seconds.
        """
        self._collectives.barrier(drop_after)

    def enter(self) -> None:
        """Call it after building and registering the state. Only a newcomer to an elastic job has to wait.

        That returns at the job's next step boundary, with the others' registered state loaded. Raises
        `JobEnded` if the job finishes first.
        """
        self._engine.check()
        self._steps.enter()

    def next_step(self) -> None:
        """End a step. In an elastic job all workers meet here, ranks change and newcomers enter.

        Our optimizers do it themselves, until the script does. Call it last in the loop.
        """
        self._engine.check()
        self._steps.next_step()

    def wait(self) -> None:
        """Wait for this worker's transfers, in this scope and those within it."""
        self._engine.wait_all(self._scope)

    def stats(self, *, reset: bool = False) -> Stats:
        """Where this worker's time goes in a step, over all scopes. `print` it for a summary with advice.

        It covers the steps since the first, or since the last call with `reset`, and sends nothing.
        """
        compressed = any(rules.compression.coding for rules in list(self._session.scopes.rules.values()))
        return self._engine.stats(compressed, bool(reset))

    def register_state(self, name: str, obj: Stateful | None, *, per_rank: bool | None = None) -> None:
        """Have checkpoints hold `obj.state_dict()`. Where that differs by rank, each gets its own back.

        States load in order of registration. A name of this scope that is taken keeps its place and gets
        the new object, or with None is given up.

        Args:
            per_rank: False: all get the main worker's. True: refuse to load under another number of workers,
                where by default all get the main worker's.
        """
        self._engine.check()
        if per_rank and self.elastic:
            raise Mismatch(f"state {name!r} cannot be per_rank: in an elastic job no worker keeps its rank")
        self._session.registry.register(self._scope, checked_label("state", name), obj, per_rank)

    def save_checkpoint(
        self,
        path: str | os.PathLike[str],
        extra: Any = None,
        *,
        keep_last: int = 1,
        trainable_only: bool = False,
    ) -> None:
        """Add a checkpoint of this scope and those within it to a directory, whole or not at all.

        It holds their keys, optimizers and registered state, and `extra`. All workers call it after the same
        step, and only the main one touches `path`, which may be a URL. If it fails, all raise.

        Args:
            keep_last: how many checkpoints the directory keeps, this one included.
            trainable_only: leave out frozen parameters. The job that loads it must have the same ones.
        """
        if not checked_count("keep_last", keep_last):
            raise Mismatch("keep_last must be at least 1")
        save.save(
            self._session.scopes,
            self._session.registry,
            self._scope,
            path,
            extra,
            keep_last,
            bool(trainable_only),
        )

    def load_checkpoint(
        self, path: str | os.PathLike[str], missing_ok: bool = False, *, strict: bool = True
    ) -> Any:
        """Load the newest checkpoint at `path`, under any number of workers and servers, and return `extra`.

        All workers call it, after registering their state. If it is refused, all raise and nothing has
        changed.

        Args:
            missing_ok: return None if there is no checkpoint, and so `{}` for one without `extra`.
            strict: False leaves what the checkpoint does not have as it is, with a warning.
        """
        return load.load(
            self._session.scopes, self._session.registry, self._scope, path, bool(missing_ok), bool(strict)
        )

    def scope(self, name: str, *, checkpoint: bool = True, inherit_compression: bool = False) -> "KVStore":
        """A store with keys and collective calls of its own, on the same connections and priority queue.

        After `checkpoint=False`, its keys and those of scopes within it are scratch, and are never saved.
        After `inherit_compression=True`, it takes this store's compression, now and whenever that is set.
        """
        scope = (*self._scope, checked_label("scope", name))
        self._session.free_unused_scopes()
        if not checkpoint:
            self._session.registry.scratch.add(scope)
        store = KVStore(self._session, self._type, scope)
        if inherit_compression:
            self._keys.rules.pass_compression_to(store._keys.rules)
        return store

    def close(self) -> None:
        """Finish this worker's transfers, and leave the job. Closing a scope only does the first."""
        closes_session, self._closes_session = self._closes_session, False
        if closes_session:
            self._session.remove_store()
        elif self._scope and not self._engine.closed and self._engine.worker.error is None:
            self.wait()

    def __enter__(self) -> "KVStore":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        elif self._closes_session:
            self._engine.abort(error)
            self.close()

    def __repr__(self) -> str:
        scope = f", scope {'/'.join(self._scope)!r}" if self._scope else ""
        return f"<KVStore {self._type}, rank {self.rank} of {self.num_workers}{scope}>"

    # Our own front ends also use `_session`, and what follows. None of it is public.

    def _numbered(self, name: str) -> str:
        """`name#1`, then `name#2`, and so on in this scope: workers match objects by order of creation."""
        return self._session.numbered(self._scope, name)

    def _declare(self, tensors: Mapping[str, Any]) -> None:
        """Place keys for such tensors in one go, so that small ones lie side by side in this order."""
        self._keys.introduce([self._keys.describe(name, tensor) for name, tensor in tensors.items()])

    def _broadcast_from(self, root: int, key: Keys, value: Any, out: Any, *, async_op: bool = False) -> Any:
        """`broadcast` from any rank. Without `out` it only sends, and waits for no other rank."""
        rows = key_arguments(key, value, out, 0)
        if out is None:
            return self._calls.push(rows, Op.BROADCAST, 1.0, async_op, root)
        return self._calls.exchange(rows, out, Op.BROADCAST, 1.0, async_op, root)

    def _broadcast_state(self, value: Any) -> Any:
        """As `broadcast_object`, for anything that a checkpoint can hold, of any size."""
        return transfer.broadcast(self._session.scopes, self._scope, value)

    def _gather_states(self, value: Any) -> list[Any]:
        """In a fixed job: rank 0 gets every rank's such value. Another rank's list has only its own."""
        return transfer.collect(self._session.scopes, self._scope, value)

    def _set_optimizer_state_lazily(self, key: int | str, state: Callable[[], Mapping[str, Any]]) -> None:
        """Only the main worker calls `state`."""
        optimizer_state.put(self._session.scopes, self._keys.key(key), self._keys.rules.optimizer, state)

    def _free(self) -> None:
        """Give up this scope for good. The servers free its keys once all workers have."""
        self._session.free_scope(self._scope)

    def _free_later(self) -> None:
        """The same for a finalizer. It takes effect when the next scope is made."""
        self._session.free_scope_later(self._scope)
