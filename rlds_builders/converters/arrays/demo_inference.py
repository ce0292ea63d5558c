"""Inference of the fields, lengths and endings of demos from their scans."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.converters.arrays import time_axis
from rlds_builders.converters.arrays.channel_order import FrameDecoder
from rlds_builders.converters.arrays.demo_listing import DemoListing
from rlds_builders.converters.arrays.demo_scan import ArrayType, DemoScan, ValueLocation
from rlds_builders.converters.arrays.demo_trees import DemoLocation
from rlds_builders.converters.arrays.key_map import KeyMap
from rlds_builders.converters.arrays.role_mapping import ArrayMapping, RoleAssignment
from rlds_builders.episodes import value_conversion
from rlds_builders.episodes.headers import ABSENT, HEADER_DTYPE, RECORDED, count_actions
from rlds_builders.episodes.rollout import Rollout
from rlds_builders.episodes.schema import Array, Field, Schema
from rlds_builders.episodes.schema_inference import SchemaScan
from rlds_builders.errors import DataError, UsageError, add_error_context
from rlds_builders.option_syntax import format_options


class DemoInference:
    """The key map, episode headers and schema that are inferred from `scans`.

    A demo with inconsistent row counts is skipped if `listing` allows skipping, and is otherwise an error.

    Attributes:
        key_map: the key of each field, assuming that the next observations are a shifted copy of the observations.
    """

    def __init__(
        self, listing: DemoListing, scans: Sequence[DemoScan], mapping: ArrayMapping, decoder: FrameDecoder
    ) -> None:
        self.listing, self.mapping, self.decoder = listing, mapping, decoder
        with add_error_context(listing.path):
            self.roles = RoleAssignment.from_keys(
                dict.fromkeys(key for scan in scans for key in scan.array_types), mapping
            )
            extra_row_counts = time_axis.find_step_keys(scans, self.roles, mapping)
        self.scans = listing.remove_failures([self._check_row_counts(scan, extra_row_counts) for scan in scans])
        self._types: dict[ValueLocation, dict[ArrayType, DemoLocation]] = {}
        for scan in self.scans:
            for location, array_type in scan.types.items():
                self._types.setdefault(location, {}).setdefault(array_type, scan.location)
        self.key_map = self._make_key_map(extra_row_counts)
        self.headers = self._make_headers(extra_row_counts)

    def _check_row_counts(self, scan: DemoScan, extra_row_counts: dict[str, int]) -> DemoScan | DataError:
        try:
            time_axis.require_row_counts(scan, extra_row_counts, self.roles)
        except DataError as error:
            return error
        return scan

    def _make_key_map(self, extra_row_counts: dict[str, int]) -> KeyMap:
        """Return a key map in which the keys of `extra_row_counts` are step fields, and all other keys episode
        metadata.
        """
        key_map, top_level_keys, fields = KeyMap(), {key.partition("/")[0] for key, _ in self._types}, {}
        for key, name in self._types:
            if name is None and key in extra_row_counts:
                fields[key] = self._merge_fields((key, None), self.decoder.get_row_field)
            else:
                needs_key = name is not None and (key or name in top_level_keys)
                label = key if name is None else f"{key}@{name}" if needs_key else name
                key_map.episode[f"episode_metadata/{label}"] = key, name
        key_map.steps = self.roles.map_step_paths(fields, self.mapping.default_observation)
        key_map.pair_next_observations(
            lambda key, next_key: (
                not extra_row_counts[key] and self._list_row_fields(key) == self._list_row_fields(next_key)
            )
        )
        return key_map

    def _list_row_fields(self, key: str) -> set[Field]:
        return set(map(self.decoder.get_row_field, self._types[key, None]))

    def _make_headers(self, extra_row_counts: dict[str, int]) -> Array:
        """Return each demo's header. A positive value in `extra_row_counts` means that the key has a final row."""
        final_keys = {
            *self.key_map.finals.values(),
            *(key for key, extra_count in extra_row_counts.items() if extra_count > 0),
        }
        headers = np.zeros(len(self.scans), HEADER_DTYPE)
        for index, scan in enumerate(self.scans):
            has_final = not final_keys.isdisjoint(scan.array_types)
            length, final_kind = (
                time_axis.count_actions(scan, self.roles) + has_final,
                RECORDED if has_final else ABSENT,
            )
            headers[index] = length, index, final_kind, scan.terminated, scan.truncated, False
        if horizon := self.mapping.horizon:
            lengths = count_actions(headers)
            if lengths.max() > horizon:
                raise UsageError(
                    f"{self.scans[lengths.argmax()].location}: the episode has {lengths.max():,} steps; "
                    f"expected at most {horizon:,} with {format_options({'horizon': horizon})}. If each file "
                    f"has several episodes, also pass {format_options({'episodes': 'rows'})}."
                )
            headers["truncated"] |= lengths == horizon
            if "terminated" not in map(self.mapping.get_flag_meaning, self.key_map.steps.values()):
                headers["terminated"] &= lengths < horizon
        return headers

    def infer_schema(self, key_map: KeyMap) -> Schema:
        """Return the schema of the fields in `key_map`, unified over all demos."""
        step_fields = {
            path: self._merge_fields((key, None), self.decoder.get_row_field) for path, key in key_map.steps.items()
        }
        episode_schema_fields = {
            path: self._merge_fields(key, lambda array_type: array_type.full_field)
            for path, key in key_map.episode.items()
        }

        def make_placeholder(scan: DemoScan, header: Any) -> Rollout:
            """Return a rollout for `scan` and `header` whose fields have the correct row counts and no values."""
            array_types = scan.array_types
            keys_by_path = {path: key_map.get_step_keys(path, array_types, header["final"]) for path in step_fields}
            placeholder_columns: Any = {
                path: range((array_types[keys[0]].row_count or 0) + len(keys) - 1)
                for path, keys in keys_by_path.items()
                if keys
            }
            stored_fields = {path: 0 for path, location in key_map.episode.items() if location in scan.types}
            episode_fields = self.get_implied_fields(scan) | stored_fields
            return Rollout(scan.location.id, header["length"], header["final"], placeholder_columns, episode_fields)

        return SchemaScan(
            Schema(step_fields, episode_schema_fields), map(make_placeholder, self.scans, self.headers)
        ).build_schema()

    def _merge_fields(self, location: ValueLocation, get_field: Callable[[ArrayType], Field]) -> Field:
        """Return a field that can represent the value at `location` in every demo."""
        unified_field: Field | None = None
        for array_type, demo_location in self._types[location].items():
            with add_error_context(f"{demo_location}: {'@'.join(filter(None, location))}"):
                field = get_field(array_type)
                if unified_field and (unified_field.image or field.image):
                    signatures = [
                        (candidate.dtype, candidate.shape[2:], candidate.image, candidate.codec is None)
                        for candidate in (unified_field, field)
                    ]
                    if signatures[0] != signatures[1]:
                        raise DataError(
                            f"the field is {field}; expected {unified_field}, as in earlier episodes. Store "
                            "the same image type in every episode, or pass "
                            f"{format_options({'ignore': location[0]})}."
                        )
                unified_field = value_conversion.promote_field(unified_field or field, field)
        assert unified_field
        return unified_field

    def get_implied_fields(self, scan: DemoScan) -> dict[str, Any]:
        """Return the episode fields of `scan` that are derived, and not stored under a key of the demo."""
        return {path: value for path, value in scan.implied_fields.items() if path not in self.key_map.episode}


def require_keys(path: Path, mapping: ArrayMapping, scans: Sequence[DemoScan], outer_keys: Iterable[str]) -> None:
    """Raise `UsageError` if an option in `mapping` matches no key in `scans` or `outer_keys`."""
    if mapping.has_key_options:
        stored_keys = {key if name is None else f"{key}@{name}" for scan in scans for key, name in scan.types}
        mapping.require_keys(
            path, stored_keys.union(outer_keys, *(scan.ignored_keys + scan.empty_groups for scan in scans))
        )
