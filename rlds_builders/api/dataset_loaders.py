"""The `Dataset` methods that create training loaders and compute statistics."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

from rlds_builders.building.execution import DEFAULT_EXECUTION, Execution
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.loading.data_selection import (
    FieldNames,
    select_training_episodes,
    select_training_weights,
    to_name_list,
)
from rlds_builders.loading.loader import Loader
from rlds_builders.loading.options import DEFAULT_MEMORY, LoaderOptions, NormalizeOption, SampleTransform, Weights
from rlds_builders.loading.sample_builder import SampleBuilder, StepSampleBuilder
from rlds_builders.loading.sampler import DatasetSampler
from rlds_builders.loading.statistics.parallel_statistics import compute_stats
from rlds_builders.loading.statistics.result_types import Stats
from rlds_builders.loading.training_set import (
    TrainingSet,
    open_stats_source,
)
from rlds_builders.loading.transitions import TransitionBuilder
from rlds_builders.loading.windows import WindowBuilder


class LoaderFactory:
    """The base class of `Dataset`, which stores its state. `reopen` reopens the source for `Loader.refresh`."""

    def __init__(
        self, source: Source, execution: Execution = DEFAULT_EXECUTION, reopen: Callable[[], Source] | None = None
    ) -> None:
        self.source, self._execution, self._reopen = source, execution, reopen
        # Set only if the episodes of `source` are held out from training.
        self._training_set: TrainingSet | None = None

    def steps(
        self,
        batch_size: int = 256,
        *,
        include_padding: bool = False,
        fields: FieldNames | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        epochs: int | None = 1,
        drop_remainder: bool = False,
        actor: tuple[int, int] | None = None,
        equal_batches: bool = False,
        memory: float | str = DEFAULT_MEMORY,
        normalize: NormalizeOption = False,
        stats: Mapping[str, Any] | None = None,
        frame_stack: int | None = None,
        image_size: tuple[int, int] | Mapping[str, tuple[int, int]] | None = None,
        channels_first: bool = False,
        dtype: Any = None,
        transform: SampleTransform | None = None,
        weights: Weights | None = None,
    ) -> Loader:
        """Return a loader of shuffled batches of single steps. All loaders accept the options from `fields` onward.

        Args:
            include_padding: also yield padding steps, which contain only a final observation.
            fields: the step or episode fields to load, by path or group.
            shuffle: False yields samples in stored order.
            seed: the shuffle seed. By default it is random.
            epochs: the number of passes over the samples, or None to repeat indefinitely.
            drop_remainder: drop an incomplete last batch.
            actor: (index, count), to load only this process's partition of each epoch. All actors need the same `seed`.
            equal_batches: assign the same number of samples to every actor.
            memory: the memory budget for cached episodes, in bytes or as a string such as "2GB".
            normalize: True for the observation; a list of fields; or a dict that maps a field to "standard", "range",
                "percentile" or {"method": ..., "skip": [-1]}, where `skip` lists dimensions that stay unchanged.
            stats: the statistics for `normalize`. By default those of the training episodes, also for a validation
                split.
            frame_stack: the number of most recent observations to stack in each sample.
            image_size: (height, width) for every image, or a dict that maps a field to its size.
            channels_first: return images as (channels, height, width).
            dtype: the dtype of all floating-point fields, such as "float32".
            transform: `transform(sample, rng)` returns the modified sample. It runs on the loader's threads.
            weights: the relative sampling weight of each episode's samples.
        """
        return self._create_loader(
            StepSampleBuilder, LoaderOptions.from_arguments(locals()), include_padding=include_padding
        )

    def transitions(
        self,
        batch_size: int = 256,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        next_action: bool = False,
        returns_to_go: bool = False,
        timestep: bool = False,
        goals: Mapping[str, float] | None = None,
        fields: FieldNames | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        epochs: int | None = 1,
        drop_remainder: bool = False,
        actor: tuple[int, int] | None = None,
        equal_batches: bool = False,
        memory: float | str = DEFAULT_MEMORY,
        normalize: NormalizeOption = False,
        stats: Mapping[str, Any] | None = None,
        frame_stack: int | None = None,
        image_size: tuple[int, int] | Mapping[str, tuple[int, int]] | None = None,
        channels_first: bool = False,
        dtype: Any = None,
        transform: SampleTransform | None = None,
        weights: Weights | None = None,
    ) -> Loader:
        """Return a loader of `n_step` transitions: observation, action, reward, discount, terminal, next_observation.

        The TD target is `reward + discount * value(next_observation)`. The other options are those of `steps`.

        Args:
            next_action: add the action taken at `next_observation`, and `next_action_mask`.
            returns_to_go: add the discounted sum of the rewards until the end of the episode.
            timestep: add the step's index in its episode.
            goals: add `goal` and `steps_to_goal`. The dict has the probabilities of the goal types "current", "future",
                "final" and "random".
        """
        extra_fields = {
            "next_action": next_action,
            "returns_to_go": returns_to_go,
            "timestep": timestep,
            "goals": goals,
        }
        return self._create_loader(
            TransitionBuilder, LoaderOptions.from_arguments(locals()), n_step=n_step, gamma=gamma, **extra_fields
        )

    def windows(
        self,
        size: int,
        batch_size: int = 256,
        *,
        stride: int = 1,
        pad: Literal["left", "right"] | None = "left",
        fill: Literal["zeros", "edge"] = "zeros",
        action_chunk: int | None = None,
        returns_to_go: bool = False,
        include_padding: bool = False,
        fields: FieldNames | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        epochs: int | None = 1,
        drop_remainder: bool = False,
        actor: tuple[int, int] | None = None,
        equal_batches: bool = False,
        memory: float | str = DEFAULT_MEMORY,
        normalize: NormalizeOption = False,
        stats: Mapping[str, Any] | None = None,
        frame_stack: int | None = None,
        image_size: tuple[int, int] | Mapping[str, tuple[int, int]] | None = None,
        channels_first: bool = False,
        dtype: Any = None,
        transform: SampleTransform | None = None,
        weights: Weights | None = None,
    ) -> Loader:
        """Return a loader of windows of `size` consecutive steps, with `timestep` and a `mask` of the real steps.

        The other options are those of `steps`.

        Args:
            pad: "left" ends a window at each step, and "right" starts one at each step. None yields only windows that
                are entirely inside the episode.
            fill: the values for the part of a window that is outside the episode: "zeros", or "edge" to repeat the
                nearest step.
            action_chunk: make `action` this many actions, starting at the window's last step, and add `action_mask`.
        """
        window_options = {"size": size, "stride": stride, "pad": pad, "fill": fill, "action_chunk": action_chunk}
        options = LoaderOptions.from_arguments(locals())
        return self._create_loader(
            WindowBuilder, options, returns_to_go=returns_to_go, include_padding=include_padding, **window_options
        )

    def _create_loader(
        self, builder_class: Callable[..., SampleBuilder], options: LoaderOptions, **sample_options: Any
    ) -> Loader:
        if options.weights is not None:
            options = dataclasses.replace(options, weights=select_training_weights(self.source, options.weights))
        if options.normalize and options.stats is None:
            stats_source = open_stats_source(self.source, self._training_set, self._execution)
            options = dataclasses.replace(options, stats_source=stats_source)
        reopen = self._reopen and partial(_reopen_training_episodes, self._reopen, self._execution)
        sampler = DatasetSampler(
            partial(builder_class, **sample_options),
            select_training_episodes(self.source, self._execution),
            options,
            reopen,
        )
        return Loader(sampler, options.batch_size, options.drop_remainder, sampler.scalings)

    def stats(self, fields: FieldNames | None = None, *, workers: int | None = None) -> Stats:
        """Return the count, mean, std, min, max, p01 and p99 of each numeric step field, or only of `fields`.

        Padding steps and missing values are excluded.
        """
        execution = self._execution if workers is None else Execution(workers)
        return compute_stats(
            select_training_episodes(self.source, execution),
            None if fields is None else to_name_list(fields),
            execution,
        )


def _reopen_training_episodes(reopen: Callable[[], Source], execution: Execution) -> ScannedSource:
    return select_training_episodes(reopen(), execution)
