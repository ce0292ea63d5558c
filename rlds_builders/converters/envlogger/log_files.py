"""The file names of a log, and the search for logs in a directory tree.

A log is a directory with a metadata file and one subdirectory per shard. A tree has one log per actor.
"""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from rlds_builders.storage.directory_listing import to_natural_sort_key

METADATA_FILE = "metadata.riegeli"
STEPS_FILE = "steps.riegeli"
OFFSETS_FILE = "step_offsets.riegeli"
INDEX_FILE = "episode_index.riegeli"
EPISODE_METADATA_FILE = "episode_metadata.riegeli"
SHARD_FILES = (STEPS_FILE, OFFSETS_FILE, INDEX_FILE, EPISODE_METADATA_FILE)

_MAX_DETECTION_DIRECTORIES = 1000


def contains_log(root: Path) -> bool:
    directories = islice(_walk_directories(root, set()), _MAX_DETECTION_DIRECTORIES)
    return any(names & {METADATA_FILE, *SHARD_FILES} for _, names in directories)


def find_logs(root: Path) -> dict[Path, list[Path]]:
    """Return the shard directories of each log, in writing order. `root` is a tree, a log or one shard."""
    shards_by_log: dict[Path, list[Path]] = {}
    for directory, names in _walk_directories(root, set()):
        if names.intersection(SHARD_FILES):
            shards_by_log.setdefault((directory.resolve() if directory == root else directory).parent, []).append(
                directory
            )
        elif METADATA_FILE in names:
            shards_by_log.setdefault(directory, [])
    return shards_by_log


def _walk_directories(directory: Path, visited_paths: set[Path]) -> Iterator[tuple[Path, set[str]]]:
    """Yield `directory` and its subdirectories with their entry names. Skip hidden entries and `visited_paths`."""
    if (resolved_path := directory.resolve()) in visited_paths:
        return
    visited_paths.add(resolved_path)
    entries = [entry for entry in directory.iterdir() if not entry.name.startswith(".") and entry.name != "lost+found"]
    yield directory, {entry.name for entry in entries}
    for entry in sorted(entries, key=lambda entry: to_natural_sort_key(entry.name)):
        if entry.suffix != ".riegeli" and entry.is_dir():
            yield from _walk_directories(entry, visited_paths)
