"""One-step and n-step transitions for temporal-difference learning."""

import dataclasses
import re
from collections.abc import Mapping
from numbers import Real

import numpy as np

from rlds_builders.episodes.headers import RECORDED, has_ending_fields
from rlds_builders.episodes.schema import Array, Field, Schema, get_mask_path, is_in_group, select_by_prefix
from rlds_builders.errors import DataError, UsageError
from rlds_builders.formats.result_cache import ResultCache
from rlds_builders.formats.source import ScannedSource
from rlds_builders.loading.collation import SampleColumns
from rlds_builders.loading.column_table import ZERO_ROW
from rlds_builders.loading.data_selection import has_next_field, to_name_list
from rlds_builders.loading.episode_pool import EpisodePool
from rlds_builders.loading.goal_sampler import FINAL_GOAL_KIND, GoalSampler, count_observations
from rlds_builders.loading.options import LoaderOptions, require_integer
from rlds_builders.loading.returns_to_go import ReturnsToGo, select_return_fields
from rlds_builders.loading.sample_builder import (
    SampleBuilder,
    count_sample_steps,
    is_field_or_mask_under,
    select_loader_fields,
)
from rlds_builders.loading.sample_order import SampleAnchors

_COMPUTED_PATHS = ("reward", "discount", "terminal")


class TransitionBuilder(SampleBuilder):
    float_flag_paths = ("terminal",)

    def __init__(
        self,
        source: ScannedSource,
        options: LoaderOptions,
        n_step: int,
        gamma: float,
        next_action: bool,
        returns_to_go: bool,
        timestep: bool,
        goals: Mapping[str, float] | None,
    ) -> None:
        self._has_next_action, self._has_returns_to_go, self._has_timestep = next_action, returns_to_go, timestep
        self._goal_sampler = None if goals is None else GoalSampler(goals)
        self.has_random_entries = bool(self._goal_sampler)
        self.crosses_episodes = bool(self._goal_sampler and self._goal_sampler.crosses_episodes)
        self._n_step, self._gamma = require_integer("n_step", n_step), gamma
        if not isinstance(gamma, Real) or not 0 <= gamma <= 1:
            raise UsageError(f"gamma must be a number from 0 to 1; got {gamma!r}.")
        schema = source.schema
        options = dataclasses.replace(options, fields=_resolve_field_names(source, options))
        selected_schema = select_loader_fields(schema, options, [], _COMPUTED_PATHS)
        self._observation_paths: list[str] = [
            path for path in selected_schema.steps if is_field_or_mask_under(path, "observation")
        ]
        self._action_paths: list[str] = [
            path for path in selected_schema.steps if is_field_or_mask_under(path, "action")
        ]
        self._stored_next_paths: list[str] = [
            path for path in select_by_prefix(selected_schema.steps, "observation") if has_next_field(schema, path)
        ]
        self._reward_paths: list[str] = list(select_by_prefix(schema.steps, "reward"))
        _require_numeric_reward_and_discount(source)
        required_fields = select_by_prefix(schema.steps, "reward", "discount")
        # `next_observation` shares an output array with `observation`, so both or neither must be encoded.
        for path in self._stored_next_paths:
            field, next_field = schema.steps[path], schema.steps[_to_next_observation_path(path)]
            required_fields[_to_next_observation_path(path)] = next_field.replace(
                image=field.image, codec=field.codec and (next_field.codec or "png")
            )
        super().__init__(
            source,
            options,
            selected_schema,
            Schema(required_fields, select_return_fields(source).episode if returns_to_go else {}),
        )
        self.anchors = SampleAnchors(
            count_sample_steps(source.index.headers, False) - _find_incomplete_last_transitions(source)
        )
        self._declare_outputs()
        self._declare_optional_outputs()
        if returns_to_go:
            self.returns = ReturnsToGo(source, self.pool_loader, self.chunk_links, float(gamma))
        if self.chunk_links and self._goal_sampler and self._goal_sampler.has_final:
            self.chunk_links.require_later_chunks('goals={"final": ...}')

    def _declare_outputs(self) -> None:
        pool_fields = self.pool_loader.pool_schema.steps
        # `reward` and `discount` share a dtype, because TensorFlow cannot add tensors of different dtypes.
        has_float64 = any(
            field.dtype == "float64" for field in select_by_prefix(pool_fields, "reward", "discount").values()
        )
        dtype = "float64" if has_float64 else "float32"
        for path in self._reward_paths:
            # Squeeze shape (1,), so that `reward + discount * value` does not broadcast to a matrix.
            shape = () if pool_fields[path].shape == (1,) else pool_fields[path].shape
            self.add_output(path, Field(dtype, shape, keys=pool_fields[path].keys))
            if get_mask_path(path) in pool_fields:
                self.add_output(get_mask_path(path), Field("bool"))
        self.add_output("discount", Field(dtype))
        self.add_output("terminal", Field("bool"))
        self._declare_output_copies(self._observation_paths, "observation", "next_observation")

    def _declare_optional_outputs(self) -> None:
        if self._has_next_action:
            if not self._action_paths:
                raise UsageError(
                    f"{self.source.path}: next_action requires a step field action. The step fields are: "
                    f"{', '.join(self.source.schema.steps)}. Add an action with Dataset.map, or pass "
                    "next_action=False."
                )
            self.move_conflicting_outputs("next_action", "next_action_mask")
            self._declare_output_copies(self._action_paths, "action", "next_action")
            self.add_output("next_action_mask", Field("bool"))
        if self._has_returns_to_go:
            self.move_conflicting_outputs("returns_to_go")
            self.add_output("returns_to_go", self.outputs["reward"].field)
        if self._has_timestep:
            self.move_conflicting_outputs("timestep")
            self.add_output("timestep", Field("int64"))
        if self._goal_sampler:
            self.move_conflicting_outputs("goal", "steps_to_goal")
            self._declare_output_copies(self._observation_paths, "observation", "goal")
            self.add_output("steps_to_goal", Field("int64"))

    def _declare_output_copies(self, paths: list[str], old_name: str, new_name: str) -> None:
        """Declare a copy of each output at `paths`, with the group `old_name` renamed to `new_name`."""
        for path in paths:
            output = self.outputs[path]
            keys = output.field.keys and (output.field.keys[0].replace(old_name, new_name, 1), *output.field.keys[1:])
            self.outputs[path.replace(old_name, new_name, 1)] = dataclasses.replace(
                output, field=output.field.replace(keys=keys)
            )

    def add_derived_columns(self, pool: EpisodePool) -> None:
        """Compute the n-step transition at every row of `pool`, advancing all rows by one step per iteration."""
        super().add_derived_columns(pool)
        if self.chunk_links and self._goal_sampler and self._goal_sampler.has_final:
            last_chunks = self.chunk_links.last_indices[pool.episode_indices]
            last_steps = count_observations(self.source.index.headers[last_chunks]) - 1
            if self.stacked_paths:
                offsets = np.arange(1 - (self.options.frame_stack or 1), 1)
                last_chunks, last_steps = self.chunk_links.locate_steps(
                    last_chunks[:, None], last_steps[:, None] + offsets
                )
            pool.final_observations = self.pool_loader.load_steps(
                pool, last_chunks, last_steps, self._observation_paths
            )
        headers, row_count = pool.headers, len(pool.row_episodes)
        # The row of each episode's last transition.
        end_rows = pool.start_rows + self.anchors.counts[pool.episode_indices] - 1
        # The stored discount of each step, without `gamma`.
        step_discounts = (
            pool.steps["discount"].reshape(-1).astype(np.float64)
            if "discount" in pool.steps
            else np.ones(row_count + 1)
        )
        step_discounts[end_rows[headers["terminated"]]] = 0
        can_continue = step_discounts != 0
        can_continue[end_rows] = can_continue[ZERO_ROW] = False
        rewards = {
            path: pool.steps[path].reshape(row_count + 1, *self.outputs[path].field.shape)
            for path in self._reward_paths
        }
        reward_sums = {path: reward.astype(np.float64) for path, reward in rewards.items()}
        masks = {mask: pool.steps[mask].copy() for mask in map(get_mask_path, rewards) if mask in pool.steps}
        last_rows, discount, is_active = np.arange(row_count + 1), step_discounts * self._gamma, can_continue.copy()
        for step_offset in range(1, min(self._n_step, int(headers["length"].max()))):
            start_slice, shifted_slice = slice(None, -step_offset), slice(step_offset, None)
            for path, reward_sum in reward_sums.items():
                np.add(
                    reward_sum[start_slice].T,
                    discount[start_slice] * rewards[path][shifted_slice].T,
                    out=reward_sum[start_slice].T,
                    where=is_active[start_slice],
                )
            for mask, is_present in masks.items():
                is_present[start_slice] &= pool.steps[mask][shifted_slice] | ~is_active[start_slice]
            np.multiply(
                discount[start_slice],
                step_discounts[shifted_slice] * self._gamma,
                out=discount[start_slice],
                where=is_active[start_slice],
            )
            last_rows += is_active
            is_active[start_slice] &= can_continue[shifted_slice]
        has_successor = np.ones(row_count + 1, bool)
        has_successor[pool.start_rows + headers["length"] - 1] = False
        computed_columns = reward_sums | masks | {"discount": discount, "terminal": step_discounts[last_rows] == 0}
        if self.returns:
            returns = self.returns.compute_column(pool, self.outputs["reward"].field.dtype)
            computed_columns["returns_to_go"] = returns.reshape(rewards["reward"].shape)
        pool.derived_columns = {
            path: column.astype(self.outputs[path].field.dtype) for path, column in computed_columns.items()
        }
        pool.lookup_columns = {
            "last_row_offset": (last_rows - np.arange(row_count + 1)).astype(np.int32),
            "has_next": has_successor[last_rows],
        }

    def gather_columns(self, pool: EpisodePool, rows: Array) -> SampleColumns:
        gathered_columns = self.gather_step_fields(pool, rows, self.selected_schema.steps)
        gathered_columns |= self.gather_episode_fields(pool, rows)
        gathered_columns = self.rename_conflicting_columns(gathered_columns)
        gathered_columns |= {
            path: pool.derived_columns[path].take(rows, axis=0) for path in self.outputs if path in pool.derived_columns
        }
        last_rows = rows + pool.lookup_columns["last_row_offset"][rows]
        next_observations = self.gather_step_fields(
            pool, np.where(pool.lookup_columns["has_next"][rows], last_rows + 1, ZERO_ROW), self._observation_paths
        )
        if self._stored_next_paths:
            self._apply_stored_next_observations(pool, last_rows, next_observations)
        if self._has_next_action:
            row_episodes = pool.row_episodes[rows]
            step_counts = count_sample_steps(pool.headers.take(row_episodes), False)
            has_next_action = last_rows + 1 < pool.start_rows[row_episodes] + step_counts
            actions = pool.steps.gather_rows(np.where(has_next_action, last_rows + 1, ZERO_ROW), self._action_paths)
            gathered_columns |= _rename_group(actions, "action", "next_action") | {"next_action_mask": has_next_action}
        if self._has_timestep:
            gathered_columns["timestep"] = self.compute_timesteps(pool, rows)
        return gathered_columns | _rename_group(next_observations, "observation", "next_observation")

    def draw_random_columns(self, pool: EpisodePool, rows: Array, keys: Array) -> SampleColumns:
        if not self._goal_sampler:
            return {}
        goal_rows, goal_kinds = self._goal_sampler.draw_rows(pool, rows, keys)
        goal_observations = self.gather_step_fields(pool, goal_rows, self._observation_paths)
        row_episodes, goal_episodes = pool.row_episodes[rows], pool.row_episodes[goal_rows]
        is_same_episode, step_distances = goal_episodes == row_episodes, goal_rows - rows
        if links := self.chunk_links:
            last_chunks, is_final = (
                links.last_indices[pool.episode_indices[row_episodes]],
                goal_kinds == FINAL_GOAL_KIND,
            )
            is_same_episode = links.last_indices[pool.episode_indices[goal_episodes]] == last_chunks
            last_steps = count_observations(self.source.index.headers[last_chunks]) - 1
            final_timesteps = links.first_timesteps[last_chunks] + last_steps
            goal_timesteps = np.where(is_final, final_timesteps, self.compute_timesteps(pool, goal_rows))
            step_distances = goal_timesteps - self.compute_timesteps(pool, rows)
            for path, column in pool.final_observations.items():
                goal_observations[path][is_final] = column[row_episodes[is_final]]
        steps_to_goal = np.where(is_same_episode & (step_distances >= 0), step_distances, -1)
        return _rename_group(goal_observations, "observation", "goal") | {"steps_to_goal": steps_to_goal}

    def _apply_stored_next_observations(
        self, pool: EpisodePool, last_rows: Array, next_observations: SampleColumns
    ) -> None:
        """Overwrite `next_observations` with the dataset's `next_observation` at `last_rows`, where it is present."""
        for path in self._stored_next_paths:
            mask = get_mask_path(_to_next_observation_path(path))
            is_present = pool.steps[mask][last_rows] if mask in pool.steps else np.ones(len(last_rows), bool)
            for output_path, stored_values in (
                (path, pool.steps[_to_next_observation_path(path)][last_rows[is_present]]),
                (get_mask_path(path), True),
            ):
                if output_path in next_observations and self.stacked_paths:
                    stacks = self.gather_stacks(pool, last_rows[is_present], [output_path])[output_path]
                    next_observations[output_path][is_present, :-1] = stacks[:, 1:]
                    next_observations[output_path][is_present, -1] = stored_values
                elif output_path in next_observations:
                    next_observations[output_path][is_present] = stored_values


def _to_next_observation_path(path: str) -> str:
    return path.replace("observation", "next_observation", 1)


def _rename_group(columns: SampleColumns, old_name: str, new_name: str) -> SampleColumns:
    return {path.replace(old_name, new_name, 1): column for path, column in columns.items()}


def _resolve_field_names(source: ScannedSource, options: LoaderOptions) -> list[str]:
    """Return `options.fields`, plus each of `observation` and `action` that has no field in `options.fields`."""
    step_fields = source.schema.steps
    if not select_by_prefix(step_fields, "observation"):
        raise UsageError(
            f"{source.path}: transitions require a step field observation. The step fields are: "
            f"{', '.join(step_fields)}. Select one as the observation, and likewise for the action: "
            'ds.map(lambda e: {**e.steps, "observation": e.steps["NAME"]}).'
        )
    requested_names = [] if options.fields is None else to_name_list(options.fields)
    names = [re.sub(r"^next_(?=observation(/|$))", "", name) for name in requested_names]
    implicit_roles = [role for role in ("observation", "action") if not any(is_in_group(name, role) for name in names)]
    return [role for role in implicit_roles if select_by_prefix(step_fields, role)] + names


def _require_numeric_reward_and_discount(source: ScannedSource) -> None:
    for path, field in select_by_prefix(source.schema.steps, "reward", "discount").items():
        if not field.is_dense or (
            is_in_group(path, "discount") and (path != "discount" or field.shape not in ((), (1,)))
        ):
            raise DataError(
                f"{source.path}: field {path}: transitions require numeric rewards and one scalar discount per "
                f"step; found {field}. Load steps or windows instead."
            )


def _find_incomplete_last_transitions(source: ScannedSource) -> Array:
    """Return a mask of the episodes of `source` whose last transition would bootstrap from a missing observation."""
    schema, headers = source.schema, source.index.headers
    is_incomplete = (headers["final"] != RECORDED) & ~headers["terminated"] & (count_sample_steps(headers, False) > 0)
    observation_paths = list(select_by_prefix(schema.steps, "observation"))
    has_stored_next = bool(observation_paths) and all(has_next_field(schema, path) for path in observation_paths)
    mask_paths = [
        mask
        for path in observation_paths
        if has_stored_next and (mask := get_mask_path(_to_next_observation_path(path))) in schema.steps
    ]
    if has_stored_next and not mask_paths:
        return np.zeros_like(is_incomplete)
    # A third-party dataset may mark a termination only by a `discount` of 0 in the last transition.
    discount_paths = ["discount"] if "discount" in schema.steps and not has_ending_fields(schema) else []
    if not is_incomplete.any() or not (mask_paths or discount_paths):
        return is_incomplete
    cache = ResultCache(source, "dead-ends")
    if "dead" in (cached_result := cache.load_results()):
        return cached_result["dead"]
    for episode_batch in source.read(np.flatnonzero(is_incomplete), schema.select_fields(mask_paths + discount_paths)):
        end_rows = episode_batch.starts + count_sample_steps(headers[episode_batch.indices], False) - 1
        if mask_paths:
            is_incomplete[episode_batch.indices] &= ~np.all(
                [episode_batch.steps[mask][end_rows] for mask in mask_paths], axis=0
            )
        if discount_paths:
            is_incomplete[episode_batch.indices] &= episode_batch.steps["discount"].reshape(-1)[end_rows] != 0
    cache.save_results({"dead": is_incomplete})
    return is_incomplete
