"""The files of one dataset, and the construction of a source for each episode layout."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.building.execution import DEFAULT_EXECUTION, Execution
from rlds_builders.building.skip_policy import assign_numbers_with_gaps
from rlds_builders.building.source_factory import open_files
from rlds_builders.building.source_scan import scan_source
from rlds_builders.converters.arrays import (
    FILES,
    environment_streams,
    episode_layout,
    file_discovery,
    file_metadata,
    known_layouts,
)
from rlds_builders.converters.arrays.autoreset import AmbiguousAutoresetError, apply_autoreset
from rlds_builders.converters.arrays.containers import (
    ArrayContainer,
    ContainerFactory,
    FilteredContainer,
    GroupArrays,
    StepFileArrays,
    get_container,
    is_hdf5,
    open_container,
)
from rlds_builders.converters.arrays.demo_listing import DemoListing
from rlds_builders.converters.arrays.demo_trees import ROOT_GROUP, DemoLocation
from rlds_builders.converters.arrays.episode_boundaries import EpisodeBoundaries, FlatRows, apply_horizon
from rlds_builders.converters.arrays.episode_trees import ContainerTreeOpener, MembersByEpisode, SharedContainer
from rlds_builders.converters.arrays.flat_source import FlatArraySource
from rlds_builders.converters.arrays.postprocessing import postprocess_source
from rlds_builders.converters.arrays.role_mapping import NO_AUTORESET, ArrayMapping, create_ambiguity_error
from rlds_builders.converters.arrays.sidecars import SidecarReader
from rlds_builders.converters.arrays.table_shards import group_shards, is_continued_in
from rlds_builders.converters.arrays.tree_source import TreeSource, infer_directory_splits
from rlds_builders.converters.flat_arrays import reject_pickled_arrays
from rlds_builders.errors import AmbiguousMappingError, DataError, add_error_context, translate_parse_errors
from rlds_builders.formats import key_aliases
from rlds_builders.formats.diagnostics import Diagnostic
from rlds_builders.formats.metadata_merge import factor_common_metadata
from rlds_builders.formats.source import Source
from rlds_builders.option_syntax import format_flags
from rlds_builders.storage import hdf5
from rlds_builders.storage.file_handles import PerProcessHandle
from rlds_builders.storage.file_versions import FileSnapshot
from rlds_builders.storage.hdf5_groups import GroupContents
from rlds_builders.transforms.concatenated_source import concatenate_sources


@dataclass
class ArrayFileSet:
    """The data files `paths` under `path`, with methods that probe their layout and open them as a source."""

    path: Path
    paths: list[Path]
    mapping: ArrayMapping
    skip_bad: bool = False
    execution: Execution = DEFAULT_EXECUTION
    memory_container: ArrayContainer | None = None  # Replaces the single file, for arrays in memory.
    is_tabular: bool = False  # Whether each row is a step, regardless of the column names.
    _containers: dict[tuple[Path, ...], tuple[ContainerFactory, ArrayMapping]] = field(default_factory=dict)
    _snapshots: dict[tuple[Path, ...], FileSnapshot | None] = field(default_factory=dict)
    _pickled_keys: dict[str, None] = field(default_factory=dict)
    _expects_pickles: bool = False
    _shared_containers: dict[Path, SharedContainer] = field(default_factory=dict)
    _episode_unit: str = "file"  # What stores one episode, for the summary.
    _uses_shared_containers: bool = (
        False  # Whether episodes are read through a container instead of directly from HDF5 groups.
    )

    def __post_init__(self) -> None:
        self.mapping = replace(self.mapping, is_tabular=self.is_tabular)

    def _open_container(self, *files: Path) -> tuple[ContainerFactory, ArrayMapping]:
        """Return a factory for the container of `files`, and the mapping with the defaults of a known layout."""
        if files not in self._containers:
            self._snapshots[files] = self._take_snapshot(files)
            reopen: ContainerFactory = PerProcessHandle(open_container, files, self.mapping)
            if self.memory_container:
                reopen = partial(get_container, self.memory_container)
            mapping, pickled_keys = known_layouts.apply_layout_defaults(reopen(), self.mapping)
            with add_error_context(files[0]):
                reject_pickled_arrays(filter(key_aliases.get_key_role, reopen().pickled_keys))
            self._pickled_keys |= dict.fromkeys([*pickled_keys, *reopen().pickled_keys])
            self._expects_pickles |= known_layouts.has_expected_pickles(reopen())
            self._containers[files] = (
                partial(FilteredContainer, reopen, pickled_keys) if pickled_keys else reopen,
                mapping,
            )
        return self._containers[files]

    def _take_snapshot(self, files: Sequence[Path]) -> FileSnapshot | None:
        return None if self.memory_container else FileSnapshot(files)

    def open_first_rows(self) -> tuple[Path, FlatRows | None]:
        """Return the first readable file and its flat rows. The rows are None if the file stores separate episodes."""
        for file in self.paths[:-1] if self.skip_bad else ():
            with suppress(DataError):
                return file, self._try_open_rows(file)
        file = self.paths[-1 if self.skip_bad else 0]
        try:
            return file, self._try_open_rows(file)
        except DataError as error:
            if isinstance(error, AmbiguousMappingError) or len(self.paths) == 1:
                raise
            raise DataError(f"{error}\nTo skip unreadable files, pass {format_flags(skip_bad=True)}.") from None

    def _try_open_rows(self, file: Path) -> FlatRows | None:
        """Return the flat rows of `file`, or None if it stores separate episodes."""
        requested_layout = self.mapping.episodes
        if (
            not self.memory_container
            and is_hdf5(file)
            and not self.mapping.boundary
            and requested_layout not in episode_layout.LAYOUT_KEYWORDS
        ):
            with hdf5.open_file(file) as hdf5_file, add_error_context(file), translate_parse_errors():
                groups = self._find_episode_groups(hdf5_file)
                if requested_layout or len(groups) > 1 or file_discovery.is_episode_name(groups[0]):
                    return None
            with suppress(DataError):  # A file that fails to open as flat rows may still be readable as a tree.
                self._open_container(file)
            if (file,) not in self._containers:
                return None
        reopen, mapping = self._open_container(file)
        with add_error_context(file):
            self._uses_shared_containers = bool(self._find_separate_episodes(reopen(), mapping))
            return (
                None
                if self._uses_shared_containers
                else episode_layout.create_flat_rows(reopen(), mapping, file, len(self.paths) == 1)
            )

    def _find_separate_episodes(
        self, arrays: ArrayContainer, mapping: ArrayMapping
    ) -> tuple[MembersByEpisode, str] | None:
        has_row_per_step = self.is_tabular and mapping.episodes is None
        return (
            None if has_row_per_step else episode_layout.find_separate_episodes(arrays, mapping, len(self.paths) == 1)
        )

    def _find_episode_groups(self, hdf5_file: object) -> list[str]:
        if self.mapping.episodes:
            return file_discovery.find_matching_groups(hdf5_file, self.mapping.episodes)
        return file_discovery.find_episode_groups(hdf5_file, len(self.paths) == 1)

    def has_uniform_shapes(self) -> bool:
        """Return whether the first and the last of `self.paths` have the same keys and shapes."""

        def get_shapes(file: Path) -> dict[str, tuple[int, ...]]:
            return {key: shape for key, (shape, _) in self._open_container(file)[0]().types.items()}

        with suppress(DataError):
            return get_shapes(self.paths[0]) == get_shapes(self.paths[-1])
        return False

    def open_as_trees(self, episodes: MembersByEpisode | None = None) -> Source:
        """Return a source with one tree of arrays per episode. `episodes` overrides the inferred episodes."""
        snapshot = self._take_snapshot(self.paths)
        file_entries, skip_reasons = open_files(
            self.paths, partial(self._list_file_episodes, episodes=episodes), self.skip_bad
        )
        file_names, is_directory = self._get_file_names(), self.paths != [self.path]

        def get_episode_id(file: Path, group: str) -> str:
            return file_names[file] if group == ROOT_GROUP else f"{file_names[file]}/{group}" if is_directory else group

        locations_by_file = {
            file: [DemoLocation(file, name, get_episode_id(file, name)) for name in groups]
            for file, groups, _ in file_entries
        }
        sidecars = self._create_sidecars()
        source = TreeSource(
            DemoListing(self.path, self.paths, locations_by_file, skip_reasons, self.skip_bad),
            ContainerTreeOpener(self.mapping, self._shared_containers),
            sidecars,
            self.execution,
            outer_keys={key for _, _, outer_contents in file_entries for key in outer_contents.ignored_keys},
            metadata=factor_common_metadata(
                {
                    file_names[file]: file_metadata.to_metadata(outer_contents)
                    for file, _, outer_contents in file_entries
                },
                FILES,
            ),
            snapshot=snapshot,
        )
        diagnostics, note = source.info.diagnostics, Diagnostic(f"Treating each {self._episode_unit} as an episode.")
        source = source.with_info(diagnostics=diagnostics.replace(entries=(note, *diagnostics.entries)))
        self._pickled_keys |= dict.fromkeys(key for scan in source.scans for key in scan.pickled_keys)
        return self._add_diagnostics(postprocess_source(source, source.roles, self.mapping, self.execution), sidecars)

    def _list_file_episodes(
        self, file: Path, episodes: MembersByEpisode | None
    ) -> tuple[Path, list[str], GroupContents]:
        """Return `file`, the names of its episodes, and its arrays and attributes that belong to no episode."""
        if self._uses_shared_containers or self.memory_container:
            reopen, mapping = self._open_container(file)
            with add_error_context(file):
                episodes_and_unit = (episodes, "item") if episodes else self._find_separate_episodes(reopen(), mapping)
                self._shared_containers[file], outer_contents = SharedContainer.from_episodes(
                    reopen, episodes_and_unit and episodes_and_unit[0]
                )
            self._episode_unit = episodes_and_unit[1] if episodes_and_unit else "tree of arrays"
            return file, list(self._shared_containers[file].episodes), outer_contents
        if not is_hdf5(file):
            return file, [ROOT_GROUP], GroupContents()
        with hdf5.open_file(file) as hdf5_file, add_error_context(file), translate_parse_errors():
            if (groups := self._find_episode_groups(hdf5_file)) == [ROOT_GROUP]:
                return file, groups, GroupContents()
            self._episode_unit = f"group, such as {groups[0]},"
            return file, groups, file_metadata.read_file_metadata(hdf5_file, set(groups), self.mapping.ignore)

    def open_as_rows(self, try_single_table: bool) -> Source:
        """Return a source whose episodes are ranges of flat rows.

        If `try_single_table`, first try `self.paths` as one table, which succeeds only if no episode has a duplicate
        step.
        """
        join_files, splits = self.mapping.table.join_files, self._get_splits(self.paths)
        if try_single_table and len(self.paths) > 1 and not splits and join_files is None:
            with suppress(DataError):
                return self._concatenate_sources([self._open_flat_source(self.paths)])
        if len(self.paths) == 1:
            return self._concatenate_sources([self._open_flat_source(self.paths)])
        file_groups, open_cached_source = [[file] for file in self.paths], cache(self._open_flat_source)

        def open_rows(file: Path) -> FlatRows:
            with suppress(DataError):  # Create the source while `file` is open, to parse the file only once.
                open_cached_source((file,))
            return self._open_rows(file)

        if self.mapping.episodes in (None, episode_layout.ROWS) and (
            self.is_tabular or join_files or self._has_episode_ids()
        ):
            file_groups = group_shards(self.paths, splits, open_rows, join_files)
            for file in (file for group in file_groups if len(group) > 1 for file in group):
                del self._containers[file,]
        ambiguity_errors: list[AmbiguousAutoresetError] = []

        def open_unless_ambiguous(group: tuple[Path, ...]) -> FlatArraySource | None:
            try:
                return open_cached_source(group)
            except AmbiguousAutoresetError as error:
                ambiguity_errors.append(error)
                return None

        optional_sources, skip_reasons = open_files(list(map(tuple, file_groups)), open_unless_ambiguous, self.skip_bad)
        sources = [source for source in optional_sources if source is not None]
        autoreset_modes = {
            None if source is None else _get_inferred_option(source, "autoreset") for source in optional_sources
        }
        # None in `autoreset_modes` can mean that a file has too few endings to infer its mode. Reopen all files with
        # the mode that was inferred from the other files.
        if len(autoreset_modes) == 2 and None in autoreset_modes:
            mapping = replace(self.mapping, autoreset=next(filter(None, autoreset_modes)))
            return replace(self, mapping=mapping, _containers={}).open_as_rows(try_single_table=False)
        if ambiguity_errors:
            raise ambiguity_errors[0]
        if id_key := next(filter(None, (_get_inferred_option(source, "episode_id") for source in sources)), None):
            # `id_key` is not inferred in a file with a single id, so pass it explicitly.
            sources = [
                source
                if _get_inferred_option(source, "episode_id")
                else self._open_flat_source(source.info.files, id_key)
                for source in sources
            ]
        return self._concatenate_sources(sources, [group[0] for group in file_groups], skip_reasons)

    def _has_episode_ids(self) -> bool:
        """Return whether the first readable file has an episode id in each row."""
        _, rows = self.open_first_rows()
        is_explicit = self.mapping.boundary and self.mapping.boundary[0] == "episode_id"
        return bool(
            is_explicit
            or (rows and rows.select_row_keys(rows.iter_named_keys(key_aliases.BOUNDARY_KEYS["episode_id"])))
        )

    def has_inner_resets(self) -> bool:
        """Return whether any of `self.paths` has a reset before its last row, and therefore several episodes."""
        for file in self.paths:
            with suppress(DataError):  # The error is raised again when the file is read, where `skip_bad` applies.
                if episode_layout.has_inner_resets(self._open_rows(file)):
                    return True
        return False

    def has_continued_episode(self, file: Path) -> bool:
        """Return whether `file` is a table whose last episode continues in the next file."""
        later_files = self.paths[self.paths.index(file) + 1 :]
        is_inferred = self.mapping.episodes is None and self.mapping.table.join_files is None
        if self.is_tabular and is_inferred and later_files and file_discovery.can_be_shard(file):
            with suppress(DataError):  # The error is raised again when the file is read, where `skip_bad` applies.
                return is_continued_in(self._open_rows(file), self._open_rows(later_files[0]))
        return False

    def _open_rows(self, file: Path) -> FlatRows:
        reopen, mapping = self._open_container(file)
        return episode_layout.create_flat_rows(reopen(), mapping, file)

    def open_as_steps(self) -> Source:
        """Return a source in which each of `self.paths` is one step, and the files of each directory are flat rows."""
        file_groups = [list(directory_files) for _, directory_files in groupby(self.paths, lambda file: file.parent)]
        sources, skip_reasons = open_files(file_groups, self._open_step_files, self.skip_bad)
        return self._concatenate_sources(sources, [files[0] for files in file_groups], skip_reasons)

    def _open_flat_source(self, files: Sequence[Path], id_key: str | None = None) -> FlatArraySource:
        """Return `files` as one flat source. If `files` have the key `id_key`, that key is the episode id."""
        reopen, mapping = self._open_container(*files)
        make_source = partial(_make_flat_source, files[0], self._snapshots[tuple(files)])
        if id_key and id_key in reopen().types:
            mapping = replace(mapping, boundary=("episode_id", id_key))
        with add_error_context(files[0]):
            rows = episode_layout.create_flat_rows(reopen(), mapping, files[0])
            if mapping.episodes == episode_layout.ENVIRONMENTS:
                rows, boundaries = environment_streams.split_second_axis(rows)
            elif mapping.episodes == episode_layout.FIRST_AXIS:
                rows, boundaries = environment_streams.split_first_axis(rows, reopen)
            else:
                return make_source(reopen, rows, episode_layout.infer_boundaries(rows))
            return make_source(partial(get_container, rows.arrays), rows, boundaries)

    def has_streams_on_first_axis(self) -> bool:
        """Return whether the layout is `first_axis` and the rows at some index continue after an episode ends."""
        if self.mapping.episodes != episode_layout.FIRST_AXIS or self.mapping.autoreset == NO_AUTORESET:
            return False
        for file in self.paths:
            with suppress(DataError):  # The error is raised again when the file is read, where `skip_bad` applies.
                reopen, mapping = self._open_container(file)
                if mapping.has_resets or environment_streams.has_early_endings(
                    episode_layout.create_flat_rows(reopen(), mapping, file, False)
                ):
                    return True
        return False

    def read_group_streams(self, groups: MembersByEpisode | None = None) -> Source:
        """Return a source that reads each of `groups` (default: the inferred groups) as one environment's consecutive
        episodes.
        """

        def read_file(file: Path) -> list[FlatArraySource]:
            reopen, mapping = self._open_container(file)
            with add_error_context(file):
                episodes_and_unit = (groups, "") if groups else self._find_separate_episodes(reopen(), mapping)
                if not episodes_and_unit:
                    return [self._open_flat_source([file])]
                sources = []
                for members in episodes_and_unit[0].values():
                    arrays = GroupArrays(reopen, {name: key for name, (key, _) in members.items()})
                    rows = episode_layout.create_flat_rows(arrays, mapping, file, False)
                    sources.append(
                        _make_flat_source(
                            file,
                            self._snapshots[file,],
                            partial(get_container, arrays),
                            rows,
                            episode_layout.infer_boundaries(rows),
                        )
                    )
                return sources

        sources_by_file, skip_reasons = open_files(self.paths, read_file, self.skip_bad)
        sources = [source for file_sources in sources_by_file for source in file_sources]
        return self._concatenate_sources(sources, self.paths, skip_reasons)

    def _get_splits(self, files: Sequence[Path]) -> list[str]:
        return infer_directory_splits(files, self.path, self.mapping.directory_splits)

    def _open_step_files(self, files: list[Path]) -> FlatArraySource:
        """Return a source in which each of `files`, which are in one directory, is one step."""
        snapshot = FileSnapshot(files)
        arrays, directory = StepFileArrays(files, self.mapping), files[0].parent
        self._pickled_keys |= dict.fromkeys(arrays.pickled_keys)
        rows = episode_layout.create_flat_rows(arrays, self.mapping, directory)
        is_calvin = (directory / known_layouts.CALVIN_EPISODES_FILE).exists()
        with add_error_context(directory):
            boundaries = (
                known_layouts.read_calvin_boundaries(directory, files)
                if is_calvin
                else episode_layout.infer_boundaries(rows)
            )
            return _make_flat_source(files[0], snapshot, partial(get_container, arrays), rows, boundaries)

    def _concatenate_sources(
        self, sources: list[FlatArraySource], first_files: Sequence[Path] = (), skip_reasons: Sequence[str] = ()
    ) -> Source:
        """Return `sources` as one postprocessed source, with splits and sidecar metadata.

        `first_files` has the first file of each group of files, including the skipped groups.
        """
        if len(sources) > 1:  # Concatenation requires the same fields in all sources.
            step_paths = {
                path for flat_source in sources for path in scan_source(flat_source, self.execution).schema.steps
            }
            sources = [flat_source.keep_next_observations(step_paths) for flat_source in sources]
        if first_files and (splits := self._get_splits([flat_source.path for flat_source in sources])):
            sources = [
                flat_source.with_info(splits={name: np.arange(len(flat_source))})
                for flat_source, name in zip(sources, splits, strict=True)
            ]
        source = concatenate_sources(sources, self.execution) if len(sources) > 1 else sources[0]
        info, sidecars = source.info, self._create_sidecars()
        episode_counts = ((flat_source.path, len(flat_source)) for flat_source in sources)
        source = source.with_info(
            path=self.path,
            episodes=assign_numbers_with_gaps(info.episodes, first_files, episode_counts),
            metadata=info.metadata | (sidecars.read_metadata() if sidecars else {}),
            diagnostics=info.diagnostics.replace(
                skipped=tuple(skip_reasons), inferred_options=sources[0].info.diagnostics.inferred_options
            ),
        )
        return self._add_diagnostics(
            postprocess_source(source, sources[0].roles, self.mapping, self.execution), sidecars
        )

    def _get_file_names(self) -> dict[Path, str]:
        return file_metadata.get_file_names(self.paths, self.path.parent if self.paths == [self.path] else self.path)

    def _create_sidecars(self) -> SidecarReader | None:
        return None if self.memory_container else SidecarReader(self.path, self.paths)

    def _add_diagnostics(self, source: Source, sidecars: SidecarReader | None) -> Source:
        """Return `source` with notes on `sidecars` and on `_pickled_keys`.

        Raise an ambiguity error if there are pickled keys and `_expects_pickles` is false.
        """
        if self._pickled_keys and not self._expects_pickles:
            raise create_ambiguity_error(
                f"{self.path}: {', '.join(self._pickled_keys)}: expected plain values, found pickled objects, "
                "which are never loaded. To keep the values, save them as numeric or text arrays",
                [({"ignore": [*self.mapping.ignore, *self._pickled_keys]}, "read the data without these keys")],
            )
        warning = Diagnostic(
            f"Omitted {', '.join(self._pickled_keys)}: pickled objects are never loaded. To keep the values of "
            "these keys, save them as numeric or text arrays.",
            is_warning=True,
        )
        return source.with_info(
            *[warning] * bool(self._pickled_keys),
            *(sidecars.describe_files() if sidecars else ()),
            has_stale_metadata=bool(source.info.diagnostics.skipped),
            has_changed_steps=False,
        )


def _get_inferred_option(source: Source, option: str) -> Any:
    return source.info.diagnostics.inferred_options.get(option)


def _make_flat_source(
    path: Path,
    snapshot: FileSnapshot | None,
    reopen: ContainerFactory,
    rows: FlatRows,
    boundaries: EpisodeBoundaries | None,
) -> FlatArraySource:
    """Return the source for `rows`, after applying the options `autoreset` and `horizon` to `boundaries`."""
    if not rows.row_count:
        raise DataError("no array has any rows; expected at least one step.")
    boundaries = boundaries or rows.to_single_episode()
    if rows.mapping.episodes != ROOT_GROUP:
        boundaries = apply_autoreset(rows, boundaries)
    return FlatArraySource(path, snapshot, reopen, rows, apply_horizon(boundaries, rows.mapping.horizon))
