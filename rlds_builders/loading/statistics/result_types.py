"""The public result types of `Dataset.stats`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rlds_builders.episodes.schema import Array

MEASURES = ("mean", "std", "min", "p01", "p99", "max")
_MAX_PRINTED_DIMENSIONS = 32


@dataclass(frozen=True, eq=False)
class FieldStats:
    """The statistics of one field over the time axis. All but `count` are float64 arrays with the field's shape."""

    count: int
    mean: Array
    std: Array
    min: Array
    p01: Array
    p99: Array
    max: Array

    def to_json(self) -> dict[str, Any]:
        """Return `count`, and each of `MEASURES` as a list. NaN and infinity become None, which JSON can represent."""
        arrays_by_statistic = {name: getattr(self, name) for name in MEASURES}
        return {"count": self.count} | {
            name: np.ma.masked_invalid(values).tolist() for name, values in arrays_by_statistic.items()
        }

    @classmethod
    def from_json(cls, tree: Mapping[str, Any]) -> Self:
        return cls(tree["count"], *(np.array(tree[name], np.float64) for name in MEASURES))


class Stats(dict[str, FieldStats]):
    """`FieldStats` by path, such as `observation/state`. `str()` returns a table with one row per dimension."""

    def to_json(self) -> dict[str, Any]:
        return {path: field_stats.to_json() for path, field_stats in self.items()}

    def __repr__(self) -> str:
        return f"Stats(of {', '.join(self)}; print() shows the table)"

    def __str__(self) -> str:
        rows = [["field", "count", *MEASURES]]
        for path, field_stats in self.items():
            for index in list(np.ndindex(field_stats.mean.shape))[:_MAX_PRINTED_DIMENSIONS]:
                formatted_values = [f"{getattr(field_stats, name)[index]:.5g}" for name in MEASURES]
                rows.append([f"{path}{list(index) or ''}", f"{field_stats.count:,}", *formatted_values])
            if (omitted_count := field_stats.mean.size - _MAX_PRINTED_DIMENSIONS) > 0:
                rows.append([f"{path}: {omitted_count:,} more", *[""] * (1 + len(MEASURES))])
        name_width, *value_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([name.ljust(name_width), *map(str.rjust, cells, value_widths)]).rstrip() for name, *cells in rows
        )
