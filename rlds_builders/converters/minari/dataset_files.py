"""An opened Minari dataset: its metadata, its spaces and its episode store."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from rlds_builders.converters.minari import directory_layout, spaces
from rlds_builders.converters.minari.episode_store import MinariEpisodeStore, StoredMinariEpisode
from rlds_builders.converters.minari.metadata import SPACE_BY_KEY, remove_storage_keys
from rlds_builders.errors import DataError, UsageError, add_error_context, create_read_error
from rlds_builders.formats.key_options import is_ignored, require_matches
from rlds_builders.formats.source import Source
from rlds_builders.formats.source_info import SourceCapabilities
from rlds_builders.storage import typed_json
from rlds_builders.storage.directory_listing import list_files_recursively
from rlds_builders.storage.file_versions import FileSnapshot

T = TypeVar("T")

_MAX_LISTED_DATASETS = 10
_MAX_MISSING_EPISODES = 1_000_000
_MAX_FAST_SCAN_EPISODES = 1000  # HDF5 datasets with more episodes are `is_slow_to_scan`.


class MinariFiles:
    """The metadata, spaces and episode store of the dataset at `path`, without the keys that match `ignore`."""

    def __init__(self, path: Path, ignore: Sequence[str] = ()) -> None:
        self._ignore = ignore
        self.path = path  # The path that the user passed.
        self.data_directory = data_directory = _find_data_directory(path)
        self.container = directory_layout.detect_container(data_directory)
        metadata_file = data_directory / directory_layout.METADATA_FILE
        has_metadata_file = metadata_file.exists() or self.container != "hdf5"
        self.paths = [metadata_file] * has_metadata_file + [data_directory / directory_layout.HDF5_FILE] * (
            self.container == "hdf5"
        )
        manifest_file = data_directory / directory_layout.MANIFEST_FILE
        self.snapshot = FileSnapshot([*self.paths, *[manifest_file] * manifest_file.exists()])
        self.metadata: dict[str, Any] = typed_json.read_json(metadata_file) if has_metadata_file else {}
        if not isinstance(self.metadata, dict):
            raise DataError(
                f"{metadata_file}: expected a JSON object, found {type(self.metadata).__name__}. Copy or download "
                "it again."
            )
        self.store: MinariEpisodeStore
        root_keys: list[str] = []
        if self.container == "hdf5":
            from rlds_builders.converters.minari.hdf5_store import MinariHdf5Store

            self.store = store = MinariHdf5Store(data_directory, ignore)
            self.metadata = store.read_metadata() | self.metadata
            root_keys = store.root_keys
            if not self.metadata:
                typed_json.read_json(metadata_file)  # Raises for the missing file, which Minari 0.5+ requires.
        self.space = self._read_spaces()
        if self.container != "hdf5":
            from rlds_builders.converters.minari.arrow_store import MinariArrowStore

            shapes = {key: leaf.field.resolve_shape(0) for key, leaf in self.space.leaves.items()}
            self.store = MinariArrowStore(data_directory, str(self.container), shapes, ignore)
        self.episode_numbers = self._list_episodes()
        if ignore:
            self._require_ignored_keys(set(root_keys))

    def _require_ignored_keys(self, keys: set[str]) -> None:
        """Raise if an `ignore` pattern matches none of `keys` and no array key of an episode.

        Episodes are read only until each pattern has matched.
        """
        for episode_number in self.episode_numbers:
            if all(any(is_ignored(key, [pattern]) for key in keys) for pattern in self._ignore):
                break
            with suppress(DataError):  # The error is raised again when the episode is read.
                episode = self.store.read_episode(episode_number, lambda key: False)
                keys.update(episode.arrays, episode.ignored_keys)
        require_matches(self.path, "ignore", self._ignore, keys)

    def _read_spaces(self) -> spaces.MinariSpace:
        """Return the observation space and the action space as one `MinariSpace`."""
        combined_space = spaces.MinariSpace()
        for key, metadata_key in SPACE_BY_KEY.items():
            if metadata_key in self.metadata:
                with add_error_context(f"{self.paths[0]}: {metadata_key}"):
                    space = spaces.parse_space(self.metadata[metadata_key], key)
                combined_space.leaves |= space.leaves
                combined_space.tuples |= space.tuples
        return combined_space

    def _list_episodes(self) -> list[int]:
        """Return the episode numbers. Missing episodes below `total_episodes` are included, and raise when read."""
        stored_numbers = set(self.store.list_episode_numbers())
        total_count = self.get_total_count("total_episodes")
        if self.container != "hdf5":  # Some file systems keep the empty directories of deleted episodes.
            stored_numbers -= {
                episode_number
                for episode_number in stored_numbers
                if episode_number >= total_count > 0
                and not list_files_recursively(self.data_directory / str(episode_number))
            }
        if total_count > len(stored_numbers) + _MAX_MISSING_EPISODES:
            raise DataError(
                f"{self.data_directory}: expected {total_count:,} episodes, the total_episodes in its "
                f"metadata, found {len(stored_numbers):,}. Copy or download the dataset again, or correct "
                "total_episodes."
            )
        return sorted(stored_numbers.union(range(total_count)) if total_count > len(stored_numbers) else stored_numbers)

    def get_total_count(self, entry: str) -> int:
        value = self.metadata.get(entry, 0)
        is_integral = isinstance(value, int | np.integer) or (isinstance(value, float) and value.is_integer())
        return int(value) if is_integral else 0

    def read_episode(
        self,
        episode_number: int,
        is_requested: Callable[[str], bool],
        process_episode: Callable[[int, StoredMinariEpisode], T],
    ) -> T:
        """Return `process_episode(episode_number, episode)`, and prefix any `DataError` with the episode's location."""
        try:
            return process_episode(episode_number, self.store.read_episode(episode_number, is_requested))
        except DataError as error:
            raise type(error)(f"{self.store.describe_location(episode_number)}: {error}") from None

    def iter_readable_episodes(
        self,
        episode_numbers: Iterable[int],
        is_requested: Callable[[str], bool],
        process_episode: Callable[[int, StoredMinariEpisode], T],
    ) -> Iterator[T]:
        """Yield the result of `read_episode` for each of `episode_numbers`. Skip an episode that raises `DataError`."""
        for episode_number in episode_numbers:
            with suppress(DataError):
                yield self.read_episode(episode_number, is_requested, process_episode)

    def get_info_attributes(self) -> dict[str, Any]:
        """Return the attributes of `SourceInfo` that plain datasets and exports share. The schema is provisional."""
        is_slow_to_scan = self.container != "hdf5" or len(self.episode_numbers) > _MAX_FAST_SCAN_EPISODES
        return {
            "is_schema_guessed": True,
            "metadata": remove_storage_keys(self.metadata),
            "capabilities": SourceCapabilities(is_slow_to_scan=is_slow_to_scan),
            "snapshot": self.snapshot,
        }


def _find_data_directory(path: Path) -> Path:
    directories = directory_layout.find_data_directories(path)
    if not directories:
        file_names = (directory_layout.METADATA_FILE, directory_layout.HDF5_FILE)
        expected_files = " or ".join(f"{directory_layout.DATA_DIRECTORY}/{name}" for name in file_names)
        raise create_read_error(
            path, f"expected a Minari dataset, but there is no valid {expected_files}. Pass the dataset's directory."
        )
    if len(directories) > 1:
        listing = "".join(f"\n  {data_directory.parent}" for data_directory in directories[:_MAX_LISTED_DATASETS])
        raise UsageError(f"{path} contains {len(directories)} Minari datasets. Pass the path of one, such as:{listing}")
    return directories[0]


class MinariFilesSource(Source):
    """The base class of the sources for plain Minari datasets and for the contents of exports."""

    _files: MinariFiles

    def compute_cache_key(self) -> Any:
        """Extend the cache key with all data files. `snapshot` omits the per-episode files of Arrow and Parquet."""
        file_identities = repr(FileSnapshot(list_files_recursively(self._files.data_directory)).compute_key())
        return [super().compute_cache_key(), hashlib.sha256(file_identities.encode()).hexdigest()]
