"""`KVStore`, the public API: push, pull, collectives, server optimizers and checkpoints."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from kvserver.core.names import name_with_ranks, ranks_of
from kvserver.errors import Mismatch
from kvserver.features import Feature, require_compatible
from kvserver.observe.stats import Stats
from kvserver.wire.compression import checked_compression
from kvserver.wire.data import Op
from kvserver.wire.keys import Scope
from kvstore.checks import checked_count, checked_label, checked_ranks, checked_weight
from kvstore.connection.local_engine import LocalEngine
from kvstore.ops import inventory
from kvstore.ops.collectives.calls import Collectives
from kvstore.ops.pushpull.arguments import checked_name, checked_op, key_arguments
from kvstore.ops.tables import creation as table_creation
from kvstore.state import optimizer_state
from kvstore.state.checkpoint import load, save
from kvstore.state.registry import Stateful
from kvstore.store.base import BaseStore, Keys, Priorities
from kvstore.store.session import Session


class KVStore(BaseStore):
    """A worker's view of the job's tensors. `kvstore.create` makes one.

    A key is an `int` or a `str`. A value is a torch tensor or a NumPy array. Calls that take a key also take
    a list of keys, with lists of values and outs, and one priority or a list of them. A value may be a list
    with one tensor for each device, which is summed before it is sent. If an out is such a list, every tensor
    in it is filled.

    Larger priorities go first. Calls block unless `async_op=True`, which returns a `Handle`: leave the
    tensors alone until it is completed. Any thread may call.
    """

    OPTIMIZER = "optimizer"

    def __init__(
        self, session: Session, type: str, scope: Scope = (), *, closes_session: bool = False
    ) -> None:
        super().__init__(session, scope, closes_session=closes_session)
        self._job = session.job
        self._type = type
        self._collectives = Collectives(session.scopes, scope)

    @property
    def rank(self) -> int:
        """In a scope of some ranks, this worker's place among those, or -1 if it has none."""
        return self._engine.worker.rank_in(self._scope)

    @property
    def local_rank(self) -> int:
        """This worker's index among the workers on its host."""
        return self._engine.worker.roster.local_rank

    @property
    def num_workers(self) -> int:
        return len(self._engine.worker.members(self._scope))

    @property
    def is_main(self) -> bool:
        return self.rank == 0 and not self._job.steps.withdrawn

    @property
    def elastic(self) -> bool:
        """Whether the job continues when workers are lost, and accepts new ones."""
        return self._engine.worker.elastic

    @property
    def joined_late(self) -> bool:
        """Whether the job was already running when this worker joined."""
        start = self._engine.worker.start
        return start is not None and start.late

    @property
    def generation(self) -> int:
        """How many times the set of workers has changed."""
        return self._engine.worker.roster.generation

    @property
    def step(self) -> int:
        """How many steps the job has finished, including those before a checkpoint or this worker's entry."""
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
        """As in MXNet: whether the store has a capability. The only one is "optimizer"."""
        if str(capability).strip().lower() != KVStore.OPTIMIZER:
            raise Mismatch(f'unknown capability {capability!r}. The only one is "optimizer".')
        return True

    def init(self, key: Keys, value: Any, sparse: bool = False) -> None:
        """Set a key to rank 0's value, and return once that is stored. An existing key keeps its value.

        A `sparse` key is a table, whose rows can be pushed and pulled individually.
        """
        self._keys.init(key_arguments(key, value, None, 0), bool(sparse))

    def init_table(
        self,
        key: int | str,
        shape: Sequence[int | None],
        dtype: Any = "float32",
        *,
        seed: int = 0,
        std: float = 1.0,
        min_count: int = 1,
        max_rows: int | None = None,
        expire_after_steps: int | None = None,
    ) -> None:
        """Like `init` with `sparse=True`, but the servers generate the values, so no worker holds the table.

        The values are normally distributed with standard deviation `std`. The random numbers depend only on
        rank 0's `seed` and the length of a row.

        A table of shape `(None, ...)` is hashed: it takes any int64 as an id, and makes an id's row at its
        first push. Only such a table takes the other arguments.

        Args:
            min_count: an id gets a row once it has been pushed this often, and until then reads as zeros.
            max_rows: beyond this many, the rows that were pushed least recently are dropped.
            expire_after_steps: a row is dropped once this many rounds have passed without it.
        """
        hashing = table_creation.checked_hashing(seed, std, min_count, max_rows, expire_after_steps)
        table_creation.create(self._keys, checked_name(key), shape, dtype, hashing)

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
        "mean". A value of None counts as zeros. With a weight of 0, this worker contributes nothing.
        """
        rows = key_arguments(key, value, None, priority)
        checked = checked_op(op, Op.SUM, Op.MEAN), checked_weight(weight)
        self._job.steps.require_entry()
        return self._calls.push(rows, *checked, async_op)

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
        """`push`, then `pull` into `out` (by default into `value`), and return the result.

        The key needs no `init` unless the scope has an optimizer. A sparse `out` gets the rows that the round
        touched.
        """
        rows = key_arguments(key, value, out, priority)
        checked = checked_op(op, Op.SUM, Op.MEAN), checked_weight(weight)
        self._job.steps.require_entry()
        if self._keys.rules.optimizer:
            self._keys.look_up(rows)
        return self._calls.exchange(rows, value if out is None else out, *checked, async_op)

    def delete(self, key: Keys) -> None:
        """Delete keys or published models, and free their memory. All workers call it."""
        names = key_arguments(key, None, None, 0).names
        inventory.delete_together(self._keys, self._collectives, names)
        self._forget_published(names)

    def set_optimizer(self, optimizer: Any, **settings: Any) -> None:
        """Run an optimizer on the servers, with this scope's summed pushes as the gradients.

        All workers call it, and it applies from the next push. `optimizer` is "sgd", "adam", "adamw",
        "adagrad" or "rmsprop", an instance of one of those torch classes, "ftrl", "rowwise_adagrad" for
        tables, or None. The settings are torch's, plus `rescale_grad` and `clip_gradient` (by value).
        """
        self._keys.rules.set_optimizer(optimizer, settings)

    def set_hyperparameters(self, keys: Keys | None = None, **settings: Any) -> None:
        """Change the optimizer's settings for this worker's later pushes of `keys`, or of all keys."""
        names = None if keys is None else key_arguments(keys, None, None, 0).names
        self._keys.rules.change(names, settings)

    def set_gradient_compression(self, compression_params: Mapping[str, Any] | None) -> None:
        """Compress this scope's pushes and the returned sums, from the next push on. All workers call it.

        The "type" is "2bit" with a "threshold", "1bit", "qbit" with 2, 4 or 8 "bits", "topk" with a "k",
        "fp16", "bf16" or "none". The compression error of each push is added to the next one. It applies to
        dense keys of real floats, and to the gradients of models wrapped on this store, before or after this
        call.
        """
        self._engine.check()
        self._keys.rules.set_compression(checked_compression(compression_params))

    def get_optimizer_state(self, key: int | str) -> dict[str, Any]:
        """Return the servers' optimizer state for a key, in the form of torch's `optimizer.state[param]`.

        It reflects this worker's pushes so far. It has "step" and tensors of the key's shape, or is empty
        before the first step. For a half-precision key the tensors are float32, and "master" is the float32
        copy of the value. The other workers need not call it.
        """
        return optimizer_state.get(self._engine, self._keys.key(key))

    def set_optimizer_state(self, key: int | str, state: Mapping[str, Any]) -> None:
        """Replace a key's optimizer state by rank 0's, and leave its value alone. All workers call it."""
        optimizer_state.put(
            self._session.scopes, self._keys.key(key), self._keys.rules.optimizer, lambda: state
        )

    def set_updater(self, updater: Callable[[Any, Any, Any], object]) -> None:
        """Update this scope's keys with `updater(key, gradient, weight)`. Only for a single-process store.

        The updater gets torch tensors, changes `weight` in place, and must not call the store.
        """
        if not isinstance(self._engine, LocalEngine):
            raise Mismatch(
                "set_updater cannot send code to a server. Start the server with `--updater module:function`."
            )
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
        """Return every worker's `obj` by rank, with None for a lost worker. It must be small, plain data."""
        objects = self._collectives.all_gather_object(obj)
        return [objects.get(rank) for rank in range(self.num_workers)]

    def broadcast_object(self, obj: Any = None) -> Any:
        """Return rank 0's `obj`, which must be small, plain data."""
        return self._collectives.broadcast(obj)

    def barrier(self, *, drop_after: float | None = None) -> None:
        """Wait until all workers have got here, and their earlier pushes have reached the servers.

        An elastic job drops the workers that have not arrived within `drop_after` seconds.
        """
        self._collectives.barrier(drop_after)

    def enter(self) -> None:
        """Enter an elastic job's training loop. Call it after building and registering all state.

        A worker that joined late waits for the job's next step boundary, and loads the other workers'
        registered state. It raises `JobEnded` if the job finishes first. Any other worker returns at once.
        """
        self._engine.check()
        self._job.steps.enter()

    def next_step(self) -> None:
        """End a step. In an elastic job, all workers synchronize here, ranks change and new workers enter.

        Call it last in the loop. Until the script first calls it, kvstore's optimizers end the steps.
        """
        self._engine.check()
        self._job.steps.next_step()

    def wait(self) -> None:
        """Wait for this worker's transfers, in this scope and those within it."""
        self._engine.wait_all(self._scope)

    def stats(self, *, reset: bool = False) -> Stats:
        """Report where this worker's step time goes, over all scopes. `print` it for a summary with advice.

        It covers the steps since the first one, or since the last call with `reset`. It sends nothing.
        """
        compressed = any(rules.compression.coding for rules in list(self._session.scopes.rules.values()))
        return self._engine.stats(compressed, bool(reset))

    def register_state(self, name: str, obj: Stateful | None, *, per_rank: bool | None = None) -> None:
        """Include `obj.state_dict()` in checkpoints. If it differs by rank, each rank gets its own back.

        States load in order of registration. Registering a name again in this scope replaces its object and
        keeps its position. `obj=None` unregisters the name.

        Args:
            per_rank: With False, all ranks load the main worker's state. By default they do so only if the
                number of workers has changed. With True, such a load is refused instead.
        """
        self._engine.check()
        if per_rank:
            require_compatible(Feature.PER_RANK_STATE, *self._job.features)
        self._session.registry.register(self._scope, checked_label("state", name), obj, per_rank)

    def save_checkpoint(
        self,
        path: str | os.PathLike[str],
        extra: Any = None,
        *,
        keep_last: int = 1,
        trainable_only: bool = False,
    ) -> None:
        """Atomically add a checkpoint of this scope and its nested scopes to a directory.

        It holds their keys, optimizers and registered state, and `extra`. All workers call it after the same
        step, and only the main one touches `path`, which may be a URL. If it fails, all raise.

        Args:
            keep_last: how many checkpoints the directory keeps, this one included.
            trainable_only: leave out frozen parameters. The job that loads it must have the same ones.
        """
        keep_last = checked_count("keep_last", keep_last, least=1)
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

        All workers call it, after registering their state. If the checkpoint is rejected, all of them raise
        and nothing is changed.

        Args:
            missing_ok: return None if there is no checkpoint. One saved without `extra` then returns `{}`.
            strict: with False, state that the checkpoint lacks is left unchanged, with a warning.
        """
        return load.load(
            self._session.scopes, self._session.registry, self._scope, path, bool(missing_ok), bool(strict)
        )

    def scope(
        self,
        name: str,
        *,
        ranks: Iterable[int] | None = None,
        checkpoint: bool = True,
        inherit_compression: bool = False,
    ) -> "KVStore":
        """Return a store with its own keys and collective calls, on the same connections and priority queue.

        With `ranks`, it is a store of those of this store's workers alone, ranked anew in ascending order.
        The others need not make it, and cannot use it. The same name with other ranks is another scope.
        With `checkpoint=False`, its keys and those of its nested scopes are scratch: they are never saved.
        With `inherit_compression=True`, it follows this store's compression setting, including later changes.
        """
        scope = (*self._scope, self._scope_name(checked_label("scope", name), ranks))
        self._session.free_unused_scopes()
        if not checkpoint:
            self._session.registry.scratch.add(scope)
        store = KVStore(self._session, self._type, scope)
        if inherit_compression:
            self._keys.rules.pass_compression_to(store._keys.rules)
        return store

    def _scope_name(self, name: str, ranks: Iterable[int] | None) -> str:
        if ranks_of((name,)):
            raise Mismatch(f"a scope's name cannot end as {name!r:.80} does. Pass the ranks as `ranks=`.")
        if ranks is None:
            return name
        require_compatible(Feature.SOME_RANKS, *self._job.features)
        members = self._engine.worker.members(self._scope)
        chosen = checked_ranks(ranks, len(members))
        return (
            name if len(chosen) == len(members) else name_with_ranks(name, (members[one] for one in chosen))
        )

    def close(self) -> None:
        """Finish this worker's transfers, and leave the job. Closing a scope only finishes its transfers."""
        if self._scope and not self._engine.closed and self._engine.worker.error is None:
            self.wait()
        super().close()

    def __repr__(self) -> str:
        scope = f", scope {'/'.join(self._scope)!r}" if self._scope else ""
        return f"<KVStore {self._type}, rank {self.rank} of {self.num_workers}{scope}>"
