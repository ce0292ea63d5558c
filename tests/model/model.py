"""The naive model of a dataset, and the operations that select, cut and combine its episodes.

It does not import the product. An operation returns a new dataset, or raises `ExpectedRejectionError` or
`UnspecifiedError`.
"""

import math
from dataclasses import dataclass, replace

OBSERVATION_KEYS = ("state", "frame")


class ExpectedRejectionError(Exception):
    """The product must raise an error for this operation."""


class UnspecifiedError(Exception):
    """The manual does not determine the result of this operation, so it is not applied."""


@dataclass(frozen=True)
class EpisodeModel:
    steps: list[dict]  # One dict per action, with the keys state, frame, action, reward, instruction and tags.
    final: dict | str  # The final observation's state and frame, or "filler" or "absent".
    terminated: bool
    truncated: bool
    recording: int  # Identifies the generated episode from which this episode derives.
    parent: object  # Episodes with the same `parent` must stay in one split.
    split: str = "train"
    number: int = 0
    rank: int = 0  # The sort key for the order before any shuffle.
    id: str | None = None  # None until the product has assigned one.
    tags: frozenset = frozenset()
    # The step offsets in the parent episode of this chunk and of the next chunk, which is None for the last chunk.
    span: tuple[int, int | None] = (0, None)
    # The offset of the first step in the episode that `number` identifies, or None after steps are dropped.
    step_offset: int | None = 0

    @property
    def is_chunk(self):
        return self.span != (0, None)

    @property
    def total_reward(self):
        return sum(step["reward"] for step in self.steps)


@dataclass(frozen=True)
class DatasetModel:
    episodes: list[EpisodeModel]
    fps: float  # The actual steps per second, even if the dataset does not declare it.
    declares_fps: bool
    camera: str | None  # None, "images" or "video". Video is lossy.
    tag_names: frozenset = frozenset()
    skipped_numbers: tuple[int, ...] = ()
    number_count: int = 0  # The count of episode numbers, including those of removed episodes.

    @property
    def steps(self):
        return [step for episode in self.episodes for step in episode.steps]

    @property
    def numbers(self):
        return sorted({episode.number for episode in self.episodes})

    @property
    def splits(self):
        names = dict.fromkeys(episode.split for episode in self.episodes)
        return {name: [episode for episode in self.episodes if episode.split == name] for name in names}

    @property
    def parents(self):
        """The chunks of each parent episode, in the order of their steps."""
        sorted_episodes = sorted(self.episodes, key=lambda episode: episode.span[0])
        return {
            episode.parent: [chunk for chunk in sorted_episodes if chunk.parent == episode.parent]
            for episode in self.episodes
        }

    @property
    def has_duplicate_episodes(self):
        """Whether a recording has several parent episodes, which a split may or may not count as one."""
        return len({episode.recording for episode in self.episodes}) < len(self.parents)

    def with_episodes(self, episodes):
        return replace(self, episodes=list(episodes))

    def map_episodes(self, function):
        return self.with_episodes(map(function, self.episodes))

    def map_steps(self, function):
        """Return the dataset with each step updated by the dict that `function(step)` returns."""
        return self.map_episodes(
            lambda episode: replace(episode, steps=[step | function(step) for step in episode.steps])
        )

    def select_episodes(self, predicate):
        return self.with_episodes(filter(predicate, self.episodes))


def get_observation(step):
    return {key: step[key] for key in OBSERVATION_KEYS}


def reset_ranks(dataset):
    return dataset.with_episodes(replace(episode, rank=rank) for rank, episode in enumerate(dataset.episodes))


def renumber_episodes(dataset):
    episodes = [
        replace(episode, number=episode_number, step_offset=0)
        for episode_number, episode in enumerate(dataset.episodes)
    ]
    return replace(dataset, episodes=episodes, skipped_numbers=(), number_count=len(episodes))


def skip_episode(dataset, episode_number):
    return replace(
        dataset.select_episodes(lambda episode: episode.number != episode_number), skipped_numbers=(episode_number,)
    )


def undo_shuffle(dataset):
    return dataset.with_episodes(sorted(dataset.episodes, key=lambda episode: episode.rank))


def reorder_episodes(dataset, indices):
    return reset_ranks(dataset.with_episodes(dataset.episodes[index] for index in indices))


def store_episodes(dataset, path):
    """Return the model of `dataset` stored at `path`. Episodes are renumbered, and only chunks share a parent."""
    return renumber_episodes(dataset).map_episodes(
        lambda episode: replace(episode, parent=(path, episode.parent if episode.is_chunk else episode.number))
    )


def join_chunks(dataset):
    """Return the parent episodes of `dataset` with their chunks joined, keyed by `parent`."""
    require_all_chunks(dataset)
    return {
        parent: replace(chunks[-1], steps=[step for chunk in chunks for step in chunk.steps])
        for parent, chunks in dataset.parents.items()
    }


def filter_episodes(dataset, min_length=0, max_length=math.inf, min_return=-math.inf, ending=None):
    def is_kept(episode):
        endings = {
            None: True,
            "terminated": episode.terminated,
            "truncated": episode.truncated,
            "neither": not episode.terminated and not episode.truncated,
        }
        return min_length <= len(episode.steps) <= max_length and episode.total_reward >= min_return and endings[ending]

    parents = join_chunks(dataset)
    return dataset.select_episodes(lambda episode: is_kept(parents[episode.parent]))


def require_episode_numbers(dataset, episode_numbers):
    if not set(episode_numbers) <= {*dataset.numbers, *dataset.skipped_numbers}:
        raise ExpectedRejectionError("unknown episode number")


def require_all_chunks(dataset):
    for chunks in dataset.parents.values():
        if [*(chunk.span[0] for chunk in chunks), None] != [0, *(chunk.span[1] for chunk in chunks)]:
            raise ExpectedRejectionError("an episode lacks a chunk")


def exclude_episodes(dataset, numbers):
    require_episode_numbers(dataset, numbers)
    if set(numbers) >= set(dataset.numbers):
        raise UnspecifiedError("every episode is excluded")
    return dataset.select_episodes(lambda episode: episode.number not in numbers)


def select_top_return(dataset, share):
    returns = {parent: episode.total_reward for parent, episode in join_chunks(dataset).items()}
    sorted_returns, selected_count = sorted(returns.values(), reverse=True), math.ceil(share * len(returns))
    if selected_count < len(sorted_returns) and sorted_returns[selected_count - 1] == sorted_returns[selected_count]:
        raise UnspecifiedError("returns are tied")
    return dataset.select_episodes(lambda episode: returns[episode.parent] >= sorted_returns[selected_count - 1])


def select_splits(dataset, names):
    if not set(names) <= dataset.splits.keys():
        raise UnspecifiedError("the split is empty or unknown")
    return dataset.with_episodes(episode for name in names for episode in dataset.splits[name])


def set_fps(dataset, fps):
    if dataset.declares_fps and fps != dataset.fps:
        raise ExpectedRejectionError("the source declares a different fps")
    if fps != dataset.fps:
        raise UnspecifiedError("the timestamps may imply a different fps")
    return replace(dataset, declares_fps=True)


def split_into_chunks(dataset, action_count):
    def split_episode(episode):
        if len(episode.steps) <= action_count:
            yield episode
            return
        for start in range(0, len(episode.steps), action_count):
            stop = start + action_count
            offset, next_offset = episode.span
            span = (offset + start, offset + stop if stop < len(episode.steps) else next_offset)
            chunk = replace(episode, steps=episode.steps[start:stop], id=None, span=span, step_offset=start)
            if stop < len(episode.steps):
                chunk = replace(chunk, final=get_observation(episode.steps[stop]), terminated=False, truncated=True)
            yield chunk

    return reset_ranks(dataset.with_episodes(chunk for episode in dataset.episodes for chunk in split_episode(episode)))


def merge_datasets(first_dataset, second_dataset):
    if first_dataset.declares_fps and second_dataset.declares_fps and first_dataset.fps != second_dataset.fps:
        raise ExpectedRejectionError("the rates differ")
    if (first_dataset.fps, first_dataset.declares_fps) != (second_dataset.fps, second_dataset.declares_fps):
        raise UnspecifiedError("only one dataset declares its fps")
    used_ids, first_parents, token = {episode.id for episode in first_dataset.episodes}, first_dataset.parents, object()

    def assign_distinct_identity(episode):
        """Give `episode` a new parent if both datasets contain the same chunk, and clear its ID if that is in use."""
        spans = [
            {chunk.span[0] for chunk in parents.get(episode.parent, ())}
            for parents in (first_parents, second_dataset.parents)
        ]
        parent = (token, episode.parent) if spans[0] & spans[1] else episode.parent
        return replace(episode, parent=parent, id=None if episode.id in used_ids else episode.id)

    episodes, episode_number = [], -1
    for dataset in (first_dataset, second_dataset.map_episodes(assign_distinct_identity)):
        # Consecutive chunks keep sharing a number. A skipped episode keeps its gap, unless the order was changed.
        gaps = list(dataset.skipped_numbers) if is_sorted([episode.number for episode in dataset.episodes]) else []
        for previous_episode, episode in zip([None, *dataset.episodes], dataset.episodes, strict=False):
            while gaps and gaps[0] < episode.number:
                gaps, episode_number = gaps[1:], episode_number + 1
            episode_number += not (
                previous_episode
                and previous_episode.number == episode.number
                and previous_episode.span[0] < episode.span[0]
            )
            episodes.append(replace(episode, number=episode_number))
        episode_number += len(gaps)
    skipped_numbers = tuple(sorted(set(range(episode_number + 1)) - {episode.number for episode in episodes}))
    camera = "video" if second_dataset.camera == "video" else first_dataset.camera
    return reset_ranks(
        replace(
            first_dataset,
            episodes=episodes,
            camera=camera,
            skipped_numbers=skipped_numbers,
            number_count=episode_number + 1,
        )
    )


def is_sorted(values):
    return values == sorted(values)


def apply_marks(dataset, marks):
    """Return `dataset` with `marks`, the `episodes` object of a marks file, applied."""

    def mark_episode(episode):
        mark = marks.get(episode.number, {})
        steps = list(episode.steps)
        for tag, indices in mark.get("step_tags", {}).items():
            for index in (index - episode.step_offset for index in indices):
                if 0 <= index < len(steps):
                    steps[index] = steps[index] | {"tags": steps[index]["tags"] | {tag}}
        return replace(episode, steps=steps, tags=episode.tags | set(mark.get("tags", ())))

    rejected_numbers = [episode_number for episode_number, mark in marks.items() if mark.get("verdict") == "reject"]
    tag_names = {tag for mark in marks.values() for tag in (*mark.get("tags", ()), *mark.get("step_tags", ()))}
    marked_dataset = exclude_episodes(dataset, rejected_numbers).map_episodes(mark_episode)
    return replace(marked_dataset, tag_names=dataset.tag_names | tag_names)
