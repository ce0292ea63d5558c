"""For each writable format, its independent reader and the documented result of that reader."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tests.model import model, readers
from tests.model.lerobot_reader import read_lerobot


@dataclass(frozen=True)
class FormatModel:
    read_episodes: Callable
    # Returns an episode as the format stores it without the export manifest, or None if the format omits it.
    export_episode: Callable = lambda episode: episode
    split_names: dict | None = None  # Maps each renamed split to its stored name. None if the format stores no splits.
    is_slow_to_read: bool = False
    # Returns the exported episodes as the product reads them with `restore=False`.
    read_unrestored: Callable = lambda episodes: episodes
    truncation_field: str | None = None  # An optional step field, without which the format stores no truncation.
    # Whether `restore=False` may raise an error if only some episodes have a row for the final observation.
    infers_row_counts: bool = False
    stores_rlds_fields: bool = False  # Whether `restore=False` still returns ids, ranks and tags.
    stores_chunks: bool = False  # Whether `restore=False` still returns the parent episode of a chunk.
    reads_stored_flags: bool = False  # Whether a step field named `truncated` sets the ending.
    # Whether the format keeps the field names that the operations use, so that a sequence can continue.
    keeps_fields: bool = True

    def export_dataset(self, dataset):
        episodes = filter(None, map(self.export_episode, dataset.episodes))
        names = self.split_names
        return dataset.with_episodes(
            replace(episode, split="train" if names is None else names.get(episode.split, episode.split))
            for episode in episodes
        )

    def predict_unrestored_dataset(self, dataset, step_fields):
        exported_dataset = self.export_dataset(dataset)
        if self.reads_stored_flags and "truncated" in step_fields:
            raise model.UnspecifiedError("a flag that the source stored as an ordinary field decides the endings")
        if self.truncation_field and self.truncation_field not in step_fields:
            exported_dataset = exported_dataset.map_episodes(lambda episode: replace(episode, truncated=False))
        unrestored_dataset = exported_dataset.with_episodes(self.read_unrestored(exported_dataset.episodes))
        if not self.stores_chunks:
            unrestored_dataset = unrestored_dataset.map_episodes(
                lambda episode: replace(episode, parent=("unrestored", episode.parent, episode.id), span=(0, None))
            )
        if self.stores_rlds_fields:
            return unrestored_dataset
        unrestored_dataset = unrestored_dataset.map_episodes(lambda episode: replace(episode, id=None))
        unrestored_dataset = unrestored_dataset.map_steps(lambda _: {"tags": frozenset()}).map_episodes(
            lambda episode: replace(episode, tags=frozenset())
        )
        return replace(unrestored_dataset, tag_names=frozenset())


def require_ending(episode):
    return replace(episode, truncated=episode.truncated or not episode.terminated)


def export_minari_episode(episode):
    if episode.final != "absent":
        return require_ending(episode)
    if episode.terminated:
        return replace(episode, final="filler")
    *steps, last_step = episode.steps
    return replace(episode, steps=steps, final=model.get_observation(last_step), truncated=True) if steps else None


def export_d3rlpy_episode(episode):
    if episode.terminated or isinstance(episode.final, str):
        return episode
    final_step = episode.steps[-1] | episode.final | {"action": (0, 0, 0), "reward": 0}
    return replace(episode, steps=[*episode.steps, final_step], final="absent")


def export_envlogger_episode(episode):
    return replace(episode, final="filler") if episode.final == "absent" else episode


def add_filler(episode):
    """Return `episode` without a final observation, as in a flat file: a terminated one gets a step of zeros."""
    return replace(episode, final="filler" if episode.terminated else "absent")


def read_d4rl_unrestored(episodes):
    has_next_observations = all(
        episode.terminated or not isinstance(episode.final, str) for episode in episodes
    ) and any(not isinstance(episode.final, str) for episode in episodes)
    if not has_next_observations:
        return map(add_filler, episodes)
    zeros = {"state": (0, 0, 0), "frame": episodes[0].steps[0]["frame"] and 0}
    return (replace(episode, final=zeros) if isinstance(episode.final, str) else episode for episode in episodes)


def read_robomimic_unrestored(episodes):
    """Return `episodes` as robomimic stores them: `dones` has no truncation, and `next_obs` has no filler."""
    return (
        replace(episode, truncated=False, final="absent" if episode.final == "filler" else episode.final)
        for episode in episodes
    )


def read_table_unrestored(episodes):
    """Return `episodes` as an unrestored table has them: all in the split `train`, with zeros for a filler.

    The columns `split` and `ending/final_observation` are read as ordinary fields.
    """
    zeros = {"state": (0, 0, 0), "frame": episodes[0].steps[0]["frame"] and 0}
    return (
        replace(episode, split="train", final=zeros if episode.final == "filler" else episode.final)
        for episode in episodes
    )


def read_d3rlpy_unrestored(episodes):
    return (replace(add_filler(episode), truncated=not episode.terminated) for episode in episodes)


FORMATS = {
    "rlds": FormatModel(
        readers.read_rlds, split_names={}, is_slow_to_read=True, stores_rlds_fields=True, stores_chunks=True
    ),
    "lerobot": FormatModel(
        read_lerobot,
        lambda episode: replace(episode, final="absent"),
        split_names={},
        truncation_field="next/truncated",
    ),
    "robomimic": FormatModel(
        readers.read_robomimic,
        split_names={"val": "valid"},
        read_unrestored=read_robomimic_unrestored,
        reads_stored_flags=True,
    ),
    "hdf5": FormatModel(readers.read_hdf5, split_names={}, infers_row_counts=True),
    "rlds-hdf5": FormatModel(readers.read_rlds_hdf5, split_names={}, stores_rlds_fields=True),
    "table": FormatModel(readers.read_table, split_names={}, read_unrestored=read_table_unrestored),
    "d4rl": FormatModel(readers.read_d4rl, require_ending, read_unrestored=read_d4rl_unrestored),
    "d3rlpy": FormatModel(
        readers.read_d3rlpy, export_d3rlpy_episode, read_unrestored=read_d3rlpy_unrestored, keeps_fields=False
    ),
    "minari": FormatModel(readers.read_minari, export_minari_episode),
    "minari-arrow": FormatModel(readers.read_minari, export_minari_episode),
    "minari-parquet": FormatModel(readers.read_minari, export_minari_episode),
    "envlogger": FormatModel(readers.read_envlogger, export_envlogger_episode, keeps_fields=False),
}
