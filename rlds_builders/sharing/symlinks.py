"""Selection of the files to copy from a local directory, whose symbolic links may point to any file on the machine."""

import os
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path, PurePosixPath

from rlds_builders.building.dataset_files import DatasetFiles, is_hidden
from rlds_builders.building.overwrite_policy import list_replaceable_files
from rlds_builders.building.staging_directories import CHECKSUM_MANIFEST_FILE
from rlds_builders.errors import DataError, UsageError, escape_unprintable, format_name_list
from rlds_builders.formats.source import Source
from rlds_builders.option_syntax import format_flags, get_command_flags
from rlds_builders.storage.directory_listing import scan_directory
from rlds_builders.storage.paths import is_local

# Content-addressed caches: Hugging Face's (blobs/HASH), DVC's (ab/HASH) and git-annex's.
_CONTENT_CACHE_PATTERN = re.compile(r"/(blobs|[0-9a-f]{2})/[0-9a-f]{30,}$|/annex/objects/\w+/\w+/([^/]+)/\2$")


def select_files(
    origin: DatasetFiles, format_name: str, open_source: Callable[[], Source], follow_links: bool | None
) -> tuple[dict[str, int], list[str]]:
    """Return the size of each file of `origin` to copy, by name, and the names of the omitted links.

    A link whose target is hidden or outside the directory is followed if the link is one of the dataset's files or
    points into a content cache. `follow_links` decides for other links. If `follow_links` is None, such links are
    omitted if the dataset lists its files, and otherwise cause a `UsageError`.
    """
    if origin.is_file or not is_local(origin.path):
        return origin.list_data_sizes(), []
    policy = _LinkPolicy(origin.path, format_name, open_source, follow_links)
    policy.should_enter_directory(origin.path.absolute())
    sizes = origin.list_data_sizes(policy.should_enter_directory)
    selected_sizes = {name: size for name, size in sizes.items() if policy.should_copy_file(name)}
    if policy.ambiguous_names:
        name = min(policy.ambiguous_names)
        omit_option = "follow_links=False" if get_command_flags() is None else "--no-follow-links"
        link_target = escape_unprintable(os.path.realpath(origin.get_fs_path(name)))
        raise UsageError(
            f"{origin.format_path(name)} is a link to {link_target}, which may not be part of the dataset. "
            f"Pass {format_flags(follow_links=True)} to copy the targets of such links, or {omit_option} to omit "
            f"{escape_unprintable(format_name_list(sorted(policy.ambiguous_names)))}."
        )
    return selected_sizes, sorted(policy.omitted_names)


class _LinkPolicy:
    """Decides which symbolic links under `root` to follow, and collects the omitted and the ambiguous ones."""

    def __init__(
        self, root: Path, format_name: str, open_source: Callable[[], Source], follow_links: bool | None
    ) -> None:
        self._root, self._real_root = root.absolute(), root.resolve()
        self._format_name, self._open_source, self._follow_links = format_name, open_source, follow_links
        self.omitted_names: set[str] = set()
        self.ambiguous_names: set[str] = set()

    def should_enter_directory(self, directory: Path) -> bool:
        """Return whether to list `directory`, and if so check its dangling links, which a listing omits."""
        name = directory.relative_to(self._root).as_posix()
        if not (
            self._is_inside_root(directory.resolve())
            or name in self._dataset_directories
            or self._should_follow_link(name)
        ):
            return False
        for link in (Path(entry.path) for entry in scan_directory(directory) if entry.is_symlink()):
            if not is_hidden(link.name) and not link.exists():
                if _CONTENT_CACHE_PATTERN.search(Path(os.path.realpath(link)).as_posix()):
                    raise DataError(
                        f"{link}: the link's target is not in the cache. Fetch the file's content, as with `git "
                        "annex get`."
                    )
                self.omitted_names.add(link.relative_to(self._root).as_posix())
        return True

    def should_copy_file(self, name: str) -> bool:
        file = self._root / name
        target = file.resolve()
        if self._is_inside_root(target):
            return True
        if _CONTENT_CACHE_PATTERN.search(target.as_posix()) and self._is_inside_root(file.parent.resolve()):
            return True
        # `_listed_names` includes optional files that no reader validates, such as LICENSE, so `target.name` must equal
        # `file.name`.
        is_same_file = target.name == file.name or bool(_CONTENT_CACHE_PATTERN.search(target.as_posix()))
        return (
            name in self._read_names or (name in self._listed_names and is_same_file) or self._should_follow_link(name)
        )

    def _should_follow_link(self, name: str) -> bool:
        """Return whether to follow the link `name`, which is not a known dataset file.

        If the link is not followed, add `name` to `ambiguous_names` or `omitted_names`.
        """
        real_path = (self._root / name).resolve()
        store_directories = (
            self._root / parent for parent in PurePosixPath(name).parents[:-1] if str(parent) in self._read_names
        )
        if self._follow_links or any(
            real_path.is_relative_to(store_directory.resolve()) for store_directory in store_directories
        ):
            return True
        is_ambiguous = self._follow_links is None and (not self._listed_names or name in self._listed_names)
        (self.ambiguous_names if is_ambiguous else self.omitted_names).add(name)
        return False

    def _is_inside_root(self, real_path: Path) -> bool:
        if not real_path.is_relative_to(self._real_root):
            return False
        return not any(map(is_hidden, real_path.relative_to(self._real_root).parts))

    @cached_property
    def _read_names(self) -> set[str]:
        """The files, and the directories such as Zarr stores, from which the source reads episodes."""
        root = os.path.abspath(self._root)
        files = (Path(os.path.abspath(file)) for file in self._open_source().info.files)
        return {file.relative_to(root).as_posix() for file in files if file.is_relative_to(root)}

    @cached_property
    def _listed_names(self) -> set[str]:
        """The files that the dataset's metadata lists, or an empty set for a format that has no such list."""
        return list_replaceable_files(self._root, self._format_name) - {CHECKSUM_MANIFEST_FILE}

    @cached_property
    def _dataset_directories(self) -> set[str]:
        names = self._read_names | self._listed_names
        return self._read_names | {str(parent) for name in names for parent in PurePosixPath(name).parents}
