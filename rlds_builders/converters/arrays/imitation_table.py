"""The Arrow table of the imitation library, which has one row per trajectory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlds_builders.converters.arrays.containers import ArrayContainer, MemoryArrays
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import DataError

_STEP_COLUMNS = ("obs", "acts", "infos", "rews")


def is_imitation_schema(schema: Any) -> bool:
    """Return whether the Arrow `schema` has imitation's columns. `rews` is absent for trajectories without rewards."""
    types = dict(zip(schema.names, schema.types, strict=True))
    return (
        types.keys() | {"rews"} == {*_STEP_COLUMNS, "terminal"}
        and pa.types.is_boolean(types.pop("terminal"))
        and all(pa.types.is_list(data_type) or pa.types.is_large_list(data_type) for data_type in types.values())
    )


def has_final_observations(table: Any) -> bool:
    """Return whether the first row of `table` has one more observation than actions, as a trajectory does."""
    observation_counts, action_counts = (pc.list_value_length(table[name][:1]).to_pylist() for name in ("obs", "acts"))
    return bool(len(table)) and observation_counts[0] == (action_counts[0] or 0) + 1


class ImitationArrays:
    """A container that exposes `table` with the keys of imitation's .npz layout: the steps, `indices` and `terminal`.

    `infos` stays jsonpickle text, because decoding jsonpickle can run code.
    """

    pickled_keys: Sequence[str] = ()

    def __init__(self, table: Any, open_steps: Callable[[Any], ArrayContainer]) -> None:
        """Flatten the trajectories in `table`. `open_steps` converts an Arrow table to a container."""
        action_counts = pc.list_value_length(table["acts"]).fill_null(0).to_numpy()
        names = [name for name in _STEP_COLUMNS if name in table.column_names]
        for name in names:
            actual_counts = pc.list_value_length(table[name]).fill_null(0).to_numpy()
            expected_counts = action_counts + (name == "obs")
            if (indices := np.flatnonzero(actual_counts != expected_counts)).size:
                raise DataError(
                    f"column {name!r} has {actual_counts[indices[0]]} values in trajectory {indices[0]}; "
                    f"expected {expected_counts[indices[0]]}. Each column requires one value per action, and "
                    "'obs' one more. Correct or remove the trajectory."
                )
        if (indices := np.flatnonzero(action_counts == 0)).size:
            raise DataError(
                f"column 'acts' is empty in trajectory {indices[0]}; expected at least one action. Remove the "
                "trajectory."
            )
        containers = [open_steps(pa.table({name: pc.list_flatten(table[name])})) for name in names]
        containers += [open_steps(table.select(["terminal"])), MemoryArrays({"indices": np.cumsum(action_counts)[:-1]})]
        self._containers = {key: container for container in containers for key in container.types}
        self.types = {key: container.types[key] for key, container in self._containers.items()}
        self.ignored_keys = [key for container in containers for key in container.ignored_keys]

    def read_rows(self, key: str, start: int, stop: int) -> Array:
        return self._containers[key].read_rows(key, start, stop)

    def read_value(self, key: str) -> Any:
        return self._containers[key].read_value(key)

    def read_attributes(self) -> dict[str, dict[str, Any]]:
        return {}
