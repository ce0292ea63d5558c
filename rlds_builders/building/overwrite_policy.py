"""The overwrite policy: a file may be deleted only if the dataset's metadata lists its exact name."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from rlds_builders.building.incomplete_marker import read_incomplete_files
from rlds_builders.building.staging_directories import CHECKSUM_MANIFEST_FILE, get_journal_path
from rlds_builders.errors import DataError, UsageError
from rlds_builders.formats import registry
from rlds_builders.storage.directory_listing import list_files_recursively
from rlds_builders.storage.hub import is_hub_repository
from rlds_builders.storage.paths import is_local
from rlds_builders.storage.typed_json import read_json

_REPOSITORY_FILES = (".gitattributes", "README.md")


def list_file_names(directory: Path) -> set[str]:
    return {file.relative_to(directory).as_posix() for file in list_files_recursively(directory)}


def list_replaceable_files(directory: Path, format_name: str) -> set[str]:
    """Return the file names that the metadata of the `format_name` dataset in `directory` lists.

    The checksum manifest and the files of an interrupted write are included, even if there is no such dataset.
    """
    names = {CHECKSUM_MANIFEST_FILE}
    if (directory_format := registry.get_directory_format(format_name)) and directory.is_dir():
        with suppress(DataError, KeyError, TypeError, ValueError, AttributeError):  # Corrupt metadata lists no files.
            names |= directory_format.list_dataset_files(directory)
    if (
        not is_local(directory)
        and not is_hub_repository(directory)
        and (journal_path := get_journal_path(directory)).exists()
    ):
        names.update(read_json(journal_path))  # A replacement was interrupted, and may have deleted the metadata.
    return names | read_incomplete_files(directory)


def is_system_file(directory: Path, name: str) -> bool:
    """Return whether a file manager or the Hub created the file `name` in `directory`.

    A system file is preserved, and does not block an overwrite.
    """
    base_name = PurePosixPath(name).name
    return (
        base_name == ".DS_Store"
        or base_name.startswith("._")
        or (is_hub_repository(directory) and name in _REPOSITORY_FILES)
    )


def require_only_dataset_files(directory: Path, names: Iterable[str], dataset_names: Collection[str]) -> None:
    """Raise `UsageError` if any of `names` is neither in `dataset_names` nor a system file."""
    if unrelated_names := sorted(
        name for name in names if name not in dataset_names and not is_system_file(directory, name)
    ):
        count_suffix = f" and {len(unrelated_names) - 1:,} more" * (len(unrelated_names) > 1)
        raise UsageError(
            f"{directory} contains files that are not part of a dataset in this format: "
            f"{unrelated_names[0]!r}{count_suffix}. Move them out of the directory, or choose another path."
        )


def require_replaceable_directory(directory: Path, format_name: str) -> None:
    require_only_dataset_files(directory, list_file_names(directory), list_replaceable_files(directory, format_name))
