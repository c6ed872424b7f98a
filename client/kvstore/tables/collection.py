"""`EmbeddingBagCollection`: many tables, looked up in one exchange."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from kvserver.errors import Mismatch
from kvstore.tables.modules import EmbeddingBag
from kvstore.tables.table import look_up, prefetch

Features = Mapping[str, Tensor | Sequence[Tensor]]


class EmbeddingBagCollection(nn.ModuleDict):
    """A dict of `kvstore.EmbeddingBag`s, whose lookups travel together.

        tables = kvstore.EmbeddingBagCollection({name: kvstore.EmbeddingBag(None, 64) for name in names})
        pooled = tables({"user": user_ids, "history": (item_ids, offsets)})  # A dict with those two keys.

    A feature is what the table of that name takes: its ids, or a tuple of its ids, offsets and, if wanted,
    `per_sample_weights`. Several names may share a table.
    """

    def __init__(self, tables: Mapping[str, EmbeddingBag]) -> None:
        if not isinstance(tables, Mapping | nn.ModuleDict):
            raise Mismatch(f"expected a dict of kvstore.EmbeddingBag by name, not a {type(tables).__name__}")
        super().__init__(tables)
        self._tables_of(dict.fromkeys(tables, ()))

    def forward(self, features: Features) -> dict[str, Tensor]:
        tables, inputs = self._tables_of(features), _inputs(features)
        found = look_up(tables, [ids for ids, *_ in inputs])
        return {
            name: table._pool(rows, *rest)
            for name, table, rows, (_, *rest) in zip(features, tables, found, inputs, strict=True)
        }

    def prefetch(self, features: Features) -> None:
        """As each table's `prefetch`, for features that a later forward pass will get."""
        prefetch(self._tables_of(features), [ids for ids, *_ in _inputs(features)])

    def _tables_of(self, features: Features) -> list[EmbeddingBag]:
        if not isinstance(features, Mapping):
            raise Mismatch(
                f"expected a dict of ids by the name of their table, not a {type(features).__name__}"
            )
        tables = []
        for name in features:
            if name not in self:
                raise Mismatch(
                    f"there is no table for the feature {name!r}. There are {', '.join(map(repr, self))}."
                )
            if not isinstance(table := self[name], EmbeddingBag):
                raise Mismatch(f"{name!r} must be a kvstore.EmbeddingBag, and is a {type(table)}")
            tables.append(table)
        return tables


def _inputs(features: Features) -> list[Sequence[Tensor]]:
    return [
        given if isinstance(given, tuple | list) and 0 < len(given) <= 3 else (given,)
        for given in features.values()
    ]
