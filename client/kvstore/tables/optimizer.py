"""`TableOptimizer`: a torch optimizer for embedding tables, whose updates run on the servers."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn, optim

from kvserver.errors import Mismatch
from kvserver.features import Feature, require_compatible
from kvserver.wire.update_rules import OPTIMIZERS
from kvstore.store import lowlevel, read_optimizer
from kvstore.tables.table import Table, push_gradients


class TableOptimizer(optim.Optimizer):
    """Trains `kvstore.Embedding` and `kvstore.EmbeddingBag` tables, with its state on the servers.

        optimizer = kvstore.TableOptimizer(model, "adagrad", lr=0.1)

    Args:
        tables: a table, a module with tables in it, or a list of those. Or parameter groups, as in torch,
            whose "params" are any of those.
        optimizer: "sgd", "adam", "adamw", "adagrad", "rmsprop", "rowwise_adagrad" or "ftrl".
        settings: those of `KVStore.set_optimizer`. All workers must have the same at each step.
    """

    # Makes a GradScaler always call `step`, which raises. Otherwise it could silently skip it on one worker.
    _step_supports_amp_scaling = True

    def __init__(
        self, tables: nn.Module | Iterable[nn.Module | dict[str, Any]], optimizer: str, **settings: Any
    ) -> None:
        self._name = optimizer.strip().lower() if isinstance(optimizer, str) else ""
        if self._name not in OPTIMIZERS:
            raise Mismatch(f"unknown optimizer {optimizer!r}. The servers have {', '.join(OPTIMIZERS)}.")
        # Schedulers look for "momentum" and "betas" among the defaults.
        defaults = {**OPTIMIZERS[self._name], **settings}
        self._setting_names = list(defaults)
        self._tables: dict[Tensor, Table] = {}
        self._paths: dict[Table, str] = {}
        given = [tables] if isinstance(tables, nn.Module) else list(tables)
        groups: list[Any] = given if given and isinstance(given[0], dict) else [{"params": given}]
        super().__init__(groups, defaults)
        scope = next(iter(self._tables.values()))._store
        scope.register_state("optimizer", self, per_rank=False)
        self._steps = lowlevel.job(scope).steps
        self._steps.attach(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        tables = _tables_in(param_group["params"])
        group = {**self.defaults, **param_group, "params": [table._placeholder for table in tables]}
        for table in tables:
            if table._placeholder in self._tables:
                raise Mismatch(f"{table.name!r} is in more than one parameter group")
        self._configure(tables, group)
        super().add_param_group(group)
        self._paths |= {table: f"{len(self.param_groups) - 1}.{path}" for table, path in tables.items()}
        self._tables.update({table._placeholder: table for table in tables})

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Push all tables' gradients in one exchange, clear them, and return without waiting for the others.

        The servers apply the mean over all workers, where a worker without a gradient counts as zeros. So all
        workers must call it equally often, unless the store is "dist_async".
        """
        if hasattr(self, "found_inf"):
            require_compatible(Feature.GRAD_SCALER, Feature.TABLES)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._steps.begin()
        # Configure all tables before any push, so that a refused setting leaves them in the same round.
        for group in self.param_groups:
            self._configure([self._tables[placeholder] for placeholder in group["params"]], group)
        push_gradients(self._tables.values())
        self._steps.stepped(self)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for table in self._tables.values():
            table.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """Only the settings. The per-row state is on the servers, and `kv.save_checkpoint` saves it."""
        tables = {path: table.name for table, path in self._paths.items()}
        return {**super().state_dict(), "optimizer": self._name, "tables": tables}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (saved := state_dict.get("optimizer")) != self._name:
            source = f"a TableOptimizer with {saved}" if saved else "no TableOptimizer"
            raise Mismatch(f"the state comes from {source}, and this one has {self._name}")
        for table, path in self._paths.items():
            table._check_place(path, state_dict.get("tables", {}).get(path, table.name))
        super().load_state_dict(state_dict)

    def _configure(self, tables: Iterable[Table], group: dict[str, Any]) -> None:
        optimizer, settings = read_optimizer(self._name, {name: group[name] for name in self._setting_names})
        for table in tables:
            lowlevel.set_rule(table._store, optimizer=optimizer, settings=settings)
            table._has_optimizer = True


def _tables_in(given: nn.Module | Iterable[nn.Module]) -> dict[Table, str]:
    """The tables in `given`, each with its path there."""
    tables: dict[Table, str] = {}
    for place, module in enumerate([given] if isinstance(given, nn.Module | Tensor) else given):
        if not isinstance(module, nn.Module):
            raise Mismatch(f"expected tables, or modules with tables in them, not a {type(module).__name__}")
        tables |= {
            child: f"{place}.{name}" for name, child in module.named_modules() if isinstance(child, Table)
        }
    if not tables:
        raise Mismatch("found no kvstore.Embedding or kvstore.EmbeddingBag to optimize")
    return tables
