"""Every container and episode layout yields the expected episodes, directly or with an option from the error."""

import itertools
import json
import re

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import zarr

import rlds_builders as rb
from rlds_builders.episodes.schema import flatten_tree
from rlds_builders.errors import AmbiguousMappingError

pytestmark = pytest.mark.filterwarnings("ignore::rlds_builders.errors.AmbiguousInputWarning")

ALIASES = {
    "observation": ["obs", "observations", "Observation"],
    "next_observation": ["next_obs", "obs_next"],
    "action": ["actions", "act", "acts", "action"],
    "reward": ["rewards", "rew", "reward"],
    "terminated": ["terminated", "terminal", "terminations"],
    "truncated": ["truncated", "timeout"],
}


def make_episodes(rng, has_equal_lengths):
    lengths = [int(rng.integers(3, 7))] * 3 if has_equal_lengths else rng.permutation([3, 4, 7, 5]).tolist()
    observation_size, has_final, episodes = int(rng.integers(2, 5)), rng.random() < 0.5, []
    for length in lengths:
        observations, is_last, is_terminated = (
            rng.integers(-99, 99, (length + 1, observation_size)) / 8,
            np.arange(length) == length - 1,
            rng.random() < 0.5,
        )
        episode = {
            "observation": observations[:-1],
            "action": rng.integers(1, 99, (length, 2)) / 8,
            "reward": rng.integers(9, size=length) + 0.5,
        }
        episode |= {"terminated": is_last & is_terminated, "truncated": is_last & (not is_terminated)}
        episodes.append(episode | ({"next_observation": observations[1:]} if has_final else {}))
    return episodes


def concatenate_episodes(episodes):
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}


def get_lengths(episodes):
    return np.array([len(next(iter(episode.values()))) for episode in episodes])


def concatenate_with_ids(episodes, rng, is_shuffled):
    episodes_with_ids = [
        episode | {"episode_id": np.full(length, 7 * index + 2), "step": np.arange(length)}
        for index, (episode, length) in enumerate(zip(episodes, get_lengths(episodes), strict=True))
    ]
    row_order = rng.permutation(get_lengths(episodes).sum()) if is_shuffled else slice(None)
    return {key: rows[row_order] for key, rows in concatenate_episodes(episodes_with_ids).items()}


def get_start_rows(episodes):
    return np.cumsum(get_lengths(episodes)) - get_lengths(episodes)


ROW_LAYOUTS = {
    "flags": lambda episodes, rng: concatenate_episodes(episodes),
    "ids": lambda episodes, rng: concatenate_with_ids(episodes, rng, False),
    "shuffled ids": lambda episodes, rng: concatenate_with_ids(episodes, rng, True),
    "counter": lambda episodes, rng: (
        concatenate_episodes(episodes) | {"t": np.concatenate(list(map(np.arange, get_lengths(episodes))))}
    ),
    "start flags": lambda episodes, rng: (
        concatenate_episodes(episodes)
        | {"episode_starts": np.isin(np.arange(get_lengths(episodes).sum()), get_start_rows(episodes))}
    ),
}
KEY_LAYOUTS = {
    "start rows": lambda episodes, rng: concatenate_episodes(episodes) | {"episode_starts": get_start_rows(episodes)},
    "ends": lambda episodes, rng: {
        "data": concatenate_episodes(episodes),
        "meta": {"episode_ends": np.cumsum(get_lengths(episodes))},
    },
    "last rows": lambda episodes, rng: (
        concatenate_episodes(episodes) | {"episode_ends": np.cumsum(get_lengths(episodes)) - 1}
    ),
    "lengths": lambda episodes, rng: concatenate_episodes(episodes) | {"episode_lengths": get_lengths(episodes)},
    "groups": lambda episodes, rng: {f"episode_{9 + index}": tree for index, tree in enumerate(episodes)},
    "numbered keys": lambda episodes, rng: {
        f"{key}_{9 + index}": rows for index, tree in enumerate(episodes) for key, rows in tree.items()
    },
    "first axis": lambda episodes, rng: {key: np.stack([tree[key] for tree in episodes]) for key in episodes[0]},
}


def write_hdf5(path, arrays):
    with h5py.File(path, "w", track_order=True) as file:
        file.update(arrays)


def write_zarr(path, arrays, version):
    store = zarr.storage.ZipStore(path, mode="w") if path.suffix == ".zip" else path
    group = zarr.open_group(store, mode="w", zarr_format=version)
    for key, array in arrays.items():
        group.create_array(key, data=array, chunks=(2, *array.shape[1:]))
    group.store.close()


def to_table(arrays):
    return pa.table({key: rows.tolist() for key, rows in arrays.items()})


def write_csv(path, arrays):
    columns = {
        f"{key}_{index}" if rows.ndim > 1 else key: column
        for key, rows in arrays.items()
        for index, column in enumerate(rows.reshape(len(rows), -1).T)
    }
    path.write_text("\n".join(",".join(map(str, row)) for row in [columns, *zip(*columns.values(), strict=True)]))


TREE_WRITERS = {
    "h5": write_hdf5,
    "npz": lambda path, arrays: np.savez(path, **arrays),
    "v2.zarr": lambda path, arrays: write_zarr(path, arrays, 2),
    "v3.zarr.zip": lambda path, arrays: write_zarr(path, arrays, 3),
}
TABLE_WRITERS = {
    "parquet": lambda path, arrays: pq.write_table(to_table(arrays), path, row_group_size=4),
    "arrow": lambda path, arrays: pa.feather.write_feather(to_table(arrays), path),
    "csv": write_csv,
    "jsonl": lambda path, arrays: path.write_text("\n".join(map(json.dumps, to_table(arrays).to_pylist()))),
}
LAYOUTS = [
    *itertools.product([*TREE_WRITERS, "dict"], ROW_LAYOUTS | KEY_LAYOUTS),
    *itertools.product([*TABLE_WRITERS, "frame"], ROW_LAYOUTS),
    *itertools.product([*TREE_WRITERS, *TABLE_WRITERS, "list"], ["one file per episode"]),
]


def make_opener(container, layout, episodes, rng, directory):
    def shuffle_keys(tree):
        arrays_by_key = flatten_tree(tree)
        return {key: arrays_by_key[key] for key in rng.permutation(list(arrays_by_key)).tolist()}

    if container == "list":
        return lambda **options: rb.from_episodes(map(shuffle_keys, episodes), **options)
    if layout == "one file per episode":
        for index, episode in enumerate(episodes):
            (TREE_WRITERS | TABLE_WRITERS)[container](
                directory / f"episode_{9 + index}.{container}", shuffle_keys(episode)
            )
        return lambda **options: rb.open(directory, **options)
    arrays = shuffle_keys((ROW_LAYOUTS | KEY_LAYOUTS)[layout](episodes, rng))
    if container in ("dict", "frame"):
        return lambda **options: rb.from_arrays(arrays if container == "dict" else to_table(arrays), **options)
    (TREE_WRITERS | TABLE_WRITERS)[container](path := directory / f"data.{container}", arrays)
    return lambda **options: rb.open(path, **options)


def has_expected_episodes(dataset, episodes):
    def is_equal_episode(actual, expected):
        action_count, steps = len(expected["action"]), actual.steps
        observations = np.concatenate(
            [expected["observation"], expected.get("next_observation", expected["observation"][:0])[-1:]]
        )
        pairs = [
            (steps["observation"], observations),
            *((steps[key][:action_count], expected[key]) for key in ("action", "reward")),
        ]
        pairs += [(actual[f"ending/{key}"], expected[key][-1]) for key in ("terminated", "truncated")]
        return all(np.array_equal(*pair) for pair in pairs)

    return len(dataset) == len(episodes) and all(map(is_equal_episode, dataset, episodes))


@pytest.mark.parametrize(("container", "layout"), LAYOUTS)
@pytest.mark.parametrize("seed", range(2))
def test_open_reads_each_layout_directly_or_with_suggested_option(container, layout, seed, tmp_path):
    rng = np.random.default_rng([seed, LAYOUTS.index((container, layout))])
    episodes = make_episodes(rng, has_equal_lengths=seed or layout == "first axis")
    keys_by_role = {role: str(rng.choice(aliases)) for role, aliases in ALIASES.items()}
    open_dataset = make_opener(
        container,
        layout,
        [{keys_by_role[key]: rows for key, rows in episode.items()} for episode in episodes],
        rng,
        tmp_path,
    )
    try:
        assert has_expected_episodes(open_dataset(), episodes)
        assert layout != "first axis"
    except AmbiguousMappingError as error:
        assert layout == "first axis"
        name, value = re.findall(r"^  (\w+)='(\w+)'", str(error), re.MULTILINE)[0]
        assert has_expected_episodes(open_dataset(**{name: value}), episodes)
