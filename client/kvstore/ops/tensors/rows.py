"""`Rows`, which stands in for a sparse tensor where ids can be any 64-bit integers."""

from dataclasses import dataclass
from typing import Any, ClassVar


@dataclass(eq=False)
class Rows:
    """Some rows of a table: `rows[i]` belongs to `ids[i]`. A push adds up those that share an id.

    A hashed table takes and returns it in place of a sparse tensor, whose indices cannot be that large.
    """

    ids: Any
    rows: Any
    is_sparse: ClassVar[bool] = True

    def indices(self) -> Any:
        """As of a sparse tensor."""
        return self.ids[None]

    def values(self) -> Any:
        return self.rows
