"""Turns one checked call of a store into operations of the core, declaring its keys on first use."""

import operator
from typing import Any

from kvserver.core.names import check_sendable, mismatch_text
from kvserver.core.worker.operations import Call, Key, Operation
from kvserver.core.worker.solo_mode import InitialValues
from kvserver.errors import Mismatch
from kvserver.limits import CLIENT_REQUEST_KEYS, PUSH_BUFFER_BYTES, PUSH_COST_BYTES_MIN
from kvserver.wire.control import Role
from kvserver.wire.data import Op
from kvserver.wire.keys import Intent, MemoryNeeds, Name, Reserve, Scope, Spec
from kvserver.wire.update_rules import unpack_rule
from kvstore.connection.engine import Engine
from kvstore.ops.pushpull.arguments import KeyArguments, checked_name, key_arguments
from kvstore.ops.pushpull.plan import Plan, Purpose, check_shaped
from kvstore.ops.pushpull.scope_settings import ScopeSettings
from kvstore.ops.tensors import sparse_rows
from kvstore.ops.tensors.conversion import DIMENSIONS_MAX, CallTensors, is_sparse, new_tensor, place_of
from kvstore.ops.tensors.rows import Rows
from kvstore.torch_internals import internals

# With more plans than this for each key, the cache is cleared, so that stale plans take no memory.
_PLANS_OF_A_KEY = 8


class Keyspace:
    """The keys of one scope. `Scopes` makes it."""

    def __init__(self, engine: Engine, scope: Scope, keys: dict[Name, Key], rules: ScopeSettings) -> None:
        self.keys = keys
        self.rules = rules
        self.engine = engine
        self.scope = scope
        self._plans: dict[tuple[Name, Purpose], Plan] = {}
        """The cached plans, by the first key of their call."""
        self._planned_keys = 0

    def key(self, name: Any) -> Key:
        """The record of a key that exists."""
        name = checked_name(name)
        self.look_up(key_arguments(name, None, None, 0))
        return self.keys[name]

    def table(self, name: Any) -> Key:
        """The record of a sparse key that exists."""
        key = self.keys.get(name) if type(name) is str else None
        key = key or self.key(name)
        self._check_sparse([key.spec.name])
        return key

    def describe(self, name: Name, value: Any) -> Spec:
        return self.buffers().describe(name, value)

    def init(self, rows: KeyArguments, sparse: bool) -> None:
        buffers, specs, values = self.buffers(), [], InitialValues()
        for name, value in zip(rows.names, rows.values, strict=True):
            spec = buffers.describe(name, value)
            specs.append(spec._replace(sparse=sparse or spec.sparse))
            if self.engine.worker.offers_values(self.scope) and name not in self.keys:
                values[name] = buffers.source(spec, value.to_dense() if is_sparse(value) else value)
        if ready := buffers.commit():
            ready()
        self.create(specs, values)
        self._note_places(rows)

    def create(self, specs: list[Spec], values: InitialValues, whole: bool = False) -> None:
        """Initialise keys. `values` holds what rank 0 sends for each new key. `whole`: as in `Declare`."""
        for spec in specs:
            if spec.name in self.keys and spec != (known := self.keys[spec.name].spec):
                raise Mismatch(mismatch_text(self.scope, self.engine.worker.rank, known, spec))
        self._declare(Intent.INIT, specs, values, whole)

    def introduce(self, specs: list[Spec]) -> None:
        self._declare(Intent.INTRODUCE, specs)

    def forget(self, names: list[Name]) -> None:
        """Drop all that this process keeps for keys that have been deleted."""
        with self.engine.core() as worker:
            keys = [self.keys[name] for name in names if name in self.keys]
            worker.forget(keys)
        for key in keys:
            self.rules.overrides.pop(key.spec.name, None)
            self.rules.residuals.forget(key)
        self.rules.reserved = MemoryNeeds()  # A reservation ends with its scope's last key.
        self._plans = {}

    def reserve(self, names: list[Name], more: MemoryNeeds | None = None) -> None:
        """Raise if the servers lack room for the state that these keys' rules need."""
        worker, rules = self.engine.worker, self.rules
        if worker.solo:
            return
        needs = rules.reserved.with_those_of(more or MemoryNeeds())
        for packed in {rules.overrides.get(name, rules.default) for name in names}:
            needs = needs.with_those_of(unpack_rule(packed).needs())
        if needs != rules.reserved and not self.engine.is_in_callback:
            self.engine.request("room on the servers", lambda id: Reserve(id, self.scope, needs))
            rules.reserved = needs

    def look_up(self, rows: KeyArguments) -> None:
        """Fetch the layout of keys that other workers have initialised and this one has not used yet."""
        if unknown := [Spec(name, "", ()) for name in rows.names if name not in self.keys]:
            self._declare(Intent.LOOK_UP, unknown)
            self._note_places(rows)

    def new_outs(self, rows: KeyArguments, sparse: bool = False) -> list[Any]:
        """The outs, with each missing one allocated like the key's first tensor: NumPy, or on its device."""
        missing = [name for name, out in zip(rows.names, rows.outs, strict=True) if out is None]
        self._declare(Intent.LOOK_UP, [Spec(name, "", ()) for name in missing])
        if sparse:
            self._check_sparse(missing)
        else:
            check_shaped(self.buffers(), [self.keys[name].spec for name in missing])
        make = sparse_rows.new_sparse if sparse else new_tensor
        return [
            make(self.keys[name].spec, self.keys[name].place) if out is None else out
            for name, out in zip(rows.names, rows.outs, strict=True)
        ]

    def submit(
        self,
        call: Call,
        rows: KeyArguments,
        op: Op | None,
        weight: float = 1.0,
        copy: bool = False,
        signature: str = "",
        sparse_outs: dict[int, Any] | None = None,
        root: int = 0,
    ) -> bool:
        """Start the transfers, introducing unknown keys. An error leaves everything as it was.

        With `copy`, the values are copied if the push buffer has room. Return whether they were.
        With a `signature`, the call is a collective one, and all workers must give the same.
        `sparse_outs` maps indices into `rows` to sparse outs, each of which gets its whole table.
        A broadcast takes the value of rank `root` or, in an elastic job, of the lowest rank that passes one.
        """
        worker, purpose = self.engine.worker, Purpose(op, weight.is_integer(), self.rules.optimizer)
        if sparse_outs:
            self._check_sparse([rows.names[row] for row in sparse_outs])
        sends = weight != 0 and (
            op is not Op.BROADCAST or worker.rank_in(self.scope) == root or worker.elastic
        )
        buffers, plan = self.buffers(), self._plans.get((rows.names[0], purpose)) if rows.names else None
        if plan is None or plan.keys != list(map(self.keys.get, rows.names)):
            plan = self._prepare(rows, purpose, sends)
        if copy:
            cost = sum(map(self._push_cost, rows.names, rows.values))
            copy = worker.buffer_bytes + cost <= PUSH_BUFFER_BYTES
            call.buffer_bytes = cost if copy else 0
        memory = plan.bind(buffers, rows, sparse_outs or {}, sends=sends, copy=copy)
        if self.rules.default and purpose.combines:
            self.reserve(rows.names)
        self._start(call, buffers, plan.operations(memory, rows.priorities, weight), signature)
        return copy

    def _prepare(self, rows: KeyArguments, purpose: Purpose, sends: bool) -> Plan:
        buffers, keys = self.buffers(), self.keys
        specs = [
            keys[name].spec if name in keys else buffers.describe(name, out if value is None else value)
            for name, value, out in zip(rows.names, rows.values, rows.outs, strict=True)
        ]
        plan = Plan(buffers, specs, purpose, self.rules)
        if not all(map(keys.__contains__, rows.names)):
            # A call that is going to be refused must not introduce keys.
            plan.bind(buffers, rows, {}, sends=sends, copy=False)
            if self.rules.default and purpose.combines:
                self.reserve(rows.names)
            self._declare(Intent.INTRODUCE, specs)
            self._note_places(rows)
            # A dense tensor may turn out to belong to a sparse key.
            return self._prepare(rows, purpose, sends)
        plan.keys = [keys[name] for name in rows.names]
        if rows.names:
            self._planned_keys += len(rows.names)
            if self._planned_keys > _PLANS_OF_A_KEY * len(keys):
                self._plans, self._planned_keys = {}, len(rows.names)
            self._plans[rows.names[0], purpose] = plan
        return plan

    def submit_rows(self, call: Call, rows: KeyArguments, row_ids: Any) -> None:
        """Start a pull of some rows."""
        self._check_sparse(rows.names)
        buffers, places = self.buffers(), rows.rows or [0]
        if rows.rows is None or (
            len(places) == 1 and not (isinstance(row_ids, list | tuple) and len(row_ids) == 1)
        ):
            row_ids = [row_ids]
        if (
            not isinstance(row_ids, list | tuple)
            or len(row_ids) != len(places)
            or len(set(places)) < len(places)
        ):
            raise Mismatch("a list of keys needs a list with the row_ids of each, and no key twice")
        operations = []
        for name, out, priority, ids in zip(rows.names, rows.outs, rows.priorities, row_ids, strict=True):
            key = self.keys[name]
            wanted = sparse_rows.read_ids(buffers, key.spec, ids)
            payloads, fill = sparse_rows.prepare(buffers, key.spec, None, out, wanted)(key)
            operations.append(Operation(key, priority, fill=fill, payloads=payloads))
        self._start(call, buffers, operations)

    def buffers(self) -> CallTensors:
        self.engine.check()
        return CallTensors(self.scope, self.engine.worker.rank)

    def _start(
        self, call: Call, buffers: CallTensors, operations: list[Operation], signature: str = ""
    ) -> None:
        ready = buffers.commit()
        if ready is not None and self.engine.worker.solo:
            ready()
            ready = None
        call.awaits_buffers = ready is not None
        with self.engine.core() as worker:
            worker.submit(call, operations)
            if signature:
                worker.gather(call, "all_reduce", signature)
        if ready is not None:
            self.engine.start_after(ready, call)

    def _push_cost(self, name: Name, value: Any) -> int:
        key: Key = self.keys[name]
        if key.spec.sparse and type(value) is list:
            return sum(self._push_cost(name, one) for one in value)
        if isinstance(value, Rows):
            return max(getattr(value.rows, "nbytes", 0), PUSH_COST_BYTES_MIN)
        count = (
            0 if value is None else internals.sparse_parts(value)[1].numel() if is_sparse(value) else key.size
        )
        return max(count * key.dtype.itemsize, PUSH_COST_BYTES_MIN)

    def _check_sparse(self, names: list[Name]) -> None:
        for name in names:
            if not self.keys[name].spec.sparse:
                raise self.buffers().refusal(
                    name, "it has no rows to pull. Make it with `init(..., sparse=True)`."
                )

    def _declare(
        self, intent: Intent, specs: list[Spec], values: InitialValues | None = None, whole: bool = False
    ) -> None:
        """Declare those keys that are not known here."""
        specs = [spec for spec in specs if spec.name not in self.keys]
        for spec in specs:
            check_sendable(spec.name)
            if len(spec.shape) > DIMENSIONS_MAX:
                raise self.buffers().too_many_dimensions(spec.name, spec.shape)
            if spec.sparse and not all(spec.shape or [0]):
                raise self.buffers().refusal(
                    spec.name, f"a sparse key needs rows, and has shape {spec.shape}"
                )
        # While the coordinator answers one request, a worker's has to wait.
        is_reader = self.engine.hello.role is Role.CLIENT
        length = CLIENT_REQUEST_KEYS if is_reader else len(specs) or 1
        for lo in range(0, len(specs), length):
            some = specs[lo : lo + length]
            self.engine.run(operator.methodcaller("declare", self.scope, intent, some, values, whole))

    def _note_places(self, rows: KeyArguments) -> None:
        for name, value, out in zip(rows.names, rows.values, rows.outs, strict=True):
            tensor = out if value is None else value
            if self.keys[name].place is None and tensor is not None:
                self.keys[name].place = place_of(tensor[0] if type(tensor) is list else tensor)
