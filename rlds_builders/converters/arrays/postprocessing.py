"""Checks and transforms that apply to every array source after its episodes are identified."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import map_partitions, scan_source
from rlds_builders.converters.arrays import ambiguity_checks
from rlds_builders.converters.arrays.role_mapping import ArrayMapping, RoleAssignment
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import ABSENT, FINAL_OBSERVATION_NAMES, FLAG_FIELDS, RECORDED, apply_headers
from rlds_builders.episodes.schema import Array, Schema, select_by_prefix
from rlds_builders.errors import DataError, UsageError
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.formats.transform import ScannedTransform, derive_info
from rlds_builders.transforms.field_rules import FieldInput, JoinRule
from rlds_builders.transforms.projected_source import FieldMapping, project_fields
from rlds_builders.transforms.shifted_source import ShiftedSource

_SAMPLED_EPISODE_COUNT = 8
_FINAL_KIND_PATH = "ending/final_observation"  # A column of exported tables.
_FINAL_REWARD_PATH = "episode_metadata/final_reward"


def postprocess_source(source: Source, roles: RoleAssignment, mapping: ArrayMapping, execution: Execution) -> Source:
    """Return `source` with `roles.joined_keys` concatenated and the actions aligned to the observations.

    Raise an ambiguity error if `mapping` does not determine the roles, the endings or the alignment.
    """
    if roles.joined_keys:
        source = _remove_layouts(_join_roles(scan_source(source, execution), roles.joined_keys))
    ambiguity_checks.require_roles(source, roles, mapping)
    ambiguity_checks.require_unambiguous_done(source, roles, mapping)
    action_field, has_padding_steps = source.schema.steps.get("action"), _FINAL_KIND_PATH in source.schema.steps
    with suppress(DataError):  # The error is raised again when the episode is read, where `skip_bad` applies.
        if action_field and action_field.is_dense and action_field.dtype.startswith("float"):
            sample = EpisodeBatch.join(
                source.read(np.arange(min(len(source), _SAMPLED_EPISODE_COUNT)), Schema({"action": action_field}))
            )
            has_padding_steps |= _find_padding_steps(sample).any()
    if has_padding_steps:
        source = _remove_layouts(FinalRowSource(scan_source(source, execution), execution))
    if mapping.shift:
        return _remove_layouts(ShiftedSource(scan_source(source, execution)))
    if mapping.shift is None and _FINAL_KIND_PATH not in source.schema.steps:
        ambiguity_checks.require_aligned_actions(source)
    return source


def _find_padding_steps(batch: EpisodeBatch) -> Any:
    """Return, for each episode in `batch`, whether its last row is a padding step."""
    if _FINAL_KIND_PATH in batch.steps:
        return np.isin(batch.steps[_FINAL_KIND_PATH][batch.last_rows], FINAL_OBSERVATION_NAMES[:ABSENT])
    last_actions = batch.steps["action"][batch.last_rows].reshape(len(batch), -1)
    return np.isnan(last_actions).all(axis=1) & (batch.lengths > 1) & (last_actions.size > 0)


def _remove_layouts(source: Source) -> Source:
    """Return `source` without `provenance.layouts`, whose keys and rows no longer match the fields of `source`."""
    return source.with_info(provenance=source.info.provenance.replace(layouts={}))


def _join_roles(source: ScannedSource, keys_by_role: Mapping[str, Sequence[str]]) -> ScannedSource:
    """Return `source` with the components `action/0`, `action/1`, ... of each role concatenated into one vector."""
    field_mapping, step_fields = FieldMapping.create_identity(source.schema), source.schema.steps
    for role, keys in keys_by_role.items():
        components = [
            FieldInput(path, step_fields[path])
            for index in range(len(keys))
            if (path := f"{role}/{index}") in step_fields
        ]
        if not components:  # The next observations were omitted as a shifted copy.
            continue
        if len(components) < len(keys) or not all(component.field.is_dense for component in components):
            key_descriptions = ", ".join(
                f"{key} ({component.field})" for key, component in zip(keys, components, strict=False)
            )
            raise UsageError(
                f"{source.path}: the keys of the {role} must be numeric with a fixed shape in each step to be "
                f"concatenated; got {key_descriptions}. Specify only such keys, or a single key or group."
            )
        for component in components:
            del field_mapping.steps[component.path]
        rule = field_mapping.steps[role] = JoinRule(components, None)
        rule.field = rule.field.replace(names=tuple(keys))
    return project_fields(source, field_mapping)


class FinalRowSource(ScannedTransform):
    """Marks an episode's last row as a padding step if its action is all NaN, or if the field `_FINAL_KIND_PATH`
    indicates one.
    """

    def __init__(self, source: ScannedSource, execution: Execution) -> None:
        schema = source.schema.select_fields(
            [_FINAL_KIND_PATH if _FINAL_KIND_PATH in source.schema.steps else "action"]
        )

        def find_padding_steps(indices: Array) -> Array:
            return np.concatenate([_find_padding_steps(batch) for batch in source.read(indices, schema)])

        self._has_padding_step = np.concatenate(
            map_partitions(source, np.arange(len(source)), find_padding_steps, execution)
        )
        self._has_padding_step &= source.index.headers["final"] == ABSENT
        super().__init__(source)

    def transform_info(self) -> SourceInfo:
        schema, headers = self.parent.schema, self.parent.index.headers.copy()
        headers["final"][self._has_padding_step] = RECORDED
        if (reward_field := schema.steps.get("reward")) and reward_field.is_dense:
            schema = replace(schema, episode=schema.episode | {_FINAL_REWARD_PATH: reward_field})
        episode_count = self._has_padding_step.sum()
        note = f"The last row of {episode_count:,} episodes has no action, so it is treated as the final observation."
        info = derive_info(self.parent.info, schema, [note])
        return info.replace(episodes=info.episodes.with_headers(headers))

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        parent_schema = self.parent.schema
        step_fields = schema.steps | (
            select_by_prefix(parent_schema.steps, "reward") if _FINAL_REWARD_PATH in schema.episode else {}
        )
        episode_fields = {path: field for path, field in schema.episode.items() if path in parent_schema.episode}
        batch = EpisodeBatch.join(self.parent.read(indices, Schema(step_fields, episode_fields), threads))
        headers, has_padding_step = self.index.headers[indices], self._has_padding_step[indices]
        if _FINAL_REWARD_PATH in schema.episode:
            final_rewards = batch.steps["reward"][batch.last_rows[has_padding_step]]
            batch.episode[_FINAL_REWARD_PATH] = columns.scatter_rows(
                final_rewards, has_padding_step, parent_schema.steps["reward"]
            )
        for path, field in select_by_prefix(step_fields, "action", "reward", "discount").items():
            batch.steps[path][batch.last_rows[has_padding_step]] = columns.create_zeros(
                field, int(has_padding_step.sum())
            )
        if "discount" in step_fields:
            batch.steps["discount"][batch.last_rows[has_padding_step & headers["terminated"]] - 1] = 0
        apply_headers(batch, headers, self.schema, FLAG_FIELDS)
        return batch
