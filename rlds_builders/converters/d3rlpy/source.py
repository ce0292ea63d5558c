"""The source that reads a d3rlpy dump with d3rlpy's own semantics."""

import hashlib
from pathlib import Path

import numpy as np

from rlds_builders.converters.d3rlpy.dump_file import COLUMNS, D3rlpyDump, format_array_name
from rlds_builders.converters.rollout_source import RolloutSource
from rlds_builders.episodes import columns, value_conversion
from rlds_builders.episodes.headers import ABSENT, FILLER
from rlds_builders.episodes.rollout import Rollout
from rlds_builders.episodes.schema import Schema, is_in_group, rename_top_group
from rlds_builders.errors import DataError, add_error_context, translate_parse_errors
from rlds_builders.formats.diagnostics import Diagnostics
from rlds_builders.formats.key_options import KeyOption, is_ignored, require_matches, to_pattern_list
from rlds_builders.option_syntax import format_options

_FIELD_BY_COLUMN = {"observations": "observation", "actions": "action", "rewards": "reward"}


class D3rlpySource(RolloutSource):
    """The episodes of a dump, which has an observation before each action and no final observation.

    d3rlpy uses zeros as the observation after a terminal action, and treats every other episode as truncated. A dump of
    a custom episode class may have additional columns.
    """

    def __init__(self, path: Path, *, ignore: KeyOption = None) -> None:
        super().__init__(path)
        self._dump = dump = D3rlpyDump(path)
        custom_columns = [column for column in dump.columns if column not in COLUMNS]
        require_matches(self.path, "ignore", to_pattern_list(ignore), custom_columns)
        custom_columns = [column for column in custom_columns if not is_ignored(column, to_pattern_list(ignore))]
        self._path_by_column = _FIELD_BY_COLUMN | {column: f"infos/{column}" for column in custom_columns}
        with add_error_context(self.path):
            tuple_paths = [
                path for column, path in self._path_by_column.items() if dump.list_column_keys(column, 0) != [column]
            ]
        undeclared_names = ", ".join(dump.list_undeclared_names())
        notes = (
            [f"Skipped, as in d3rlpy, because they are not in the file's columns: {undeclared_names}."]
            if undeclared_names
            else []
        )
        # `sizes` is an estimate, because querying the size of every array takes as long as reading the arrays.
        self.sizes = np.full(dump.episode_count, path.stat().st_size // max(1, dump.episode_count) + 1)
        self.guess_schema(Schema({}, tuples=frozenset(tuple_paths)), diagnostics=Diagnostics.create(notes))

    def __len__(self) -> int:
        return self._dump.episode_count

    def load(self, position: int, schema: Schema | None) -> Rollout:
        with add_error_context(self._dump.describe_location(position)), translate_parse_errors():
            is_terminated = self._dump.is_terminated(position)
            actions = self._dump.read_array("actions", position)
            row_count = len(actions) if actions.ndim else 0
            if not row_count:
                raise DataError(
                    f"actions_{position}: expected at least one row, found shape {actions.shape}. Write the dump "
                    f"again without episode {position}."
                )
            # `episode_id` includes a hash of `actions`, so that the ID differs between files but does not depend on the
            # file name.
            episode_id = f"{hashlib.sha256(actions.tobytes()).hexdigest()[:12]}/{position}"
            rollout = Rollout(
                episode_id, row_count + is_terminated, FILLER if is_terminated else ABSENT, {"action": actions}
            )
            rollout.terminated, rollout.truncated = is_terminated, not is_terminated
            for key in (
                key
                for column in self._path_by_column
                if column != "actions"
                for key in self._dump.list_column_keys(column, position)
            ):
                path = rename_top_group(key, self._path_by_column)
                array = self._dump.read_array(key, position, schema is not None and path in schema.steps)
                if not array.ndim and is_in_group(path, "infos"):
                    rollout.episode[f"episode_metadata/{key}"] = array[()]
                elif array.shape[:1] != (row_count,):
                    ignore_option = format_options({"ignore": key.partition("/")[0]})
                    remedy = f" To skip this column, pass {ignore_option}." * is_in_group(path, "infos")
                    raise DataError(
                        f"{format_array_name(key, position)}: expected {row_count} rows, found shape "
                        f"{array.shape}.{remedy}"
                    )
                elif path == "reward":
                    rollout.steps[path] = array[:, 0] if array.shape[1:] == (1,) else array
                elif is_terminated:
                    rollout.steps[path] = np.concatenate(
                        [array, columns.create_zeros(value_conversion.infer_field(array), 1)]
                    )
                else:
                    rollout.steps[path] = array
        return rollout
