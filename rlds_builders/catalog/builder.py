"""The TFDS builder class for a dataset family of the catalog."""

import hashlib
import os
import re
import types
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import tensorflow_datasets as tfds

from rlds_builders.building.execution import Execution
from rlds_builders.building.overwrite_policy import require_replaceable_directory
from rlds_builders.catalog import variant_files
from rlds_builders.catalog.dataset_family import UNNAMED_VARIANT, DatasetFamily, is_url, resolve_location
from rlds_builders.episodes.batch import find_consecutive_ranges
from rlds_builders.errors import UsageError
from rlds_builders.formats.shard_names import ShardSelection, parse_shard_selection
from rlds_builders.formats.source import Source
from rlds_builders.option_syntax import format_flag_name
from rlds_builders.rlds.builder import RldsBuilder
from rlds_builders.rlds.dataset_paths import MANIFEST_FILE
from rlds_builders.storage import typed_json
from rlds_builders.storage.paths import PathLike, as_path

MIRROR_VARIABLE = "RLDS_BUILDERS_MIRROR"

# A subset of a variant's shards has a separate config name, so that it cannot be mistaken for the full dataset.
_SHARD_SUBSET_PATTERN = re.compile(r"(?:(?P<variant>.+)_)?shards_(?P<shards>[0-9+-]+)")
_DECLARATION_KEY = "declaration"  # Key in `Provenance.origin`. The value is `_declaration_digest`.
# Key in `Provenance.origin`. The value maps a digest of the file locations to a digest of the file versions.
_VERSIONS_KEY = "versions"
_MAX_CONFIG_NAME_LENGTH = 200  # The config name is used as a directory name.


class CatalogBuilder(RldsBuilder, skip_registration=True):  # type: ignore[call-arg]
    """A TFDS builder for the variants of one dataset family. It also accepts the arguments of any TFDS builder.

    Args:
        mirror: a directory or URL to read from instead of the family's host.
        source: a file or directory that contains the data of the selected variant.
        shards: the shard numbers to build, such as `"0-4,7"`.
        workers: the number of worker processes.
    """

    FAMILY: ClassVar[DatasetFamily]
    MAX_SIMULTANEOUS_DOWNLOADS = variant_files.MAX_CONCURRENT_DOWNLOADS
    MANUAL_DOWNLOAD_INSTRUCTIONS = (
        "Optional: files in this directory are not downloaded. Use the same subdirectories as the host."
    )

    def __init__(
        self,
        *,
        config: Any = None,
        mirror: PathLike | None = None,
        source: PathLike | None = None,
        shards: ShardSelection | None = None,
        workers: int | None = None,
        **options: Any,
    ) -> None:
        if mirror is not None and source is not None:
            raise UsageError(
                f"Pass either {format_flag_name('mirror')} or {format_flag_name('source')}, not both; "
                f"got {str(mirror)!r} and {str(source)!r}."
            )
        self._mirror, self._source_path, self.workers = mirror, source, workers
        self.notes: list[str] = []  # The reader's diagnostics. They are set during the build.
        if shards is not None:
            config = self._format_subset_name(
                getattr(config, "name", config) or next(iter(self.FAMILY.variants)), shards
            )
        super().__init__(config=config, **options)
        self._options = self.remember_options(mirror=mirror, source=source, workers=workers)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the path of the YAML file, because pickle cannot import a class that was created at run time."""
        return _restore_builder, (self.FAMILY.path, self._options)

    @classmethod
    def create_family_class(cls, family: DatasetFamily, module_name: str) -> type["CatalogBuilder"]:
        """Return a builder subclass for `family`.

        TFDS registers the subclass under the family's name, as a builder that is defined in `module_name`.
        """
        configs = [
            tfds.core.BuilderConfig(name, description=variant.description or None)
            for name, variant in family.variants.items()
            if name != UNNAMED_VARIANT
        ]
        class_attributes = {
            "name": family.declaration.name,
            "VERSION": tfds.core.Version(family.declaration.version),
            "BUILDER_CONFIGS": configs,
            "FAMILY": family,
            "__module__": module_name,
        }
        return types.new_class(
            family.declaration.name, (cls,), {}, lambda namespace: namespace.update(class_attributes)
        )

    @classmethod
    def _format_subset_name(cls, variant_name: str, shards: ShardSelection) -> str | None:
        """Return the config name for `shards` of `variant_name`, or None for all shards of an unnamed variant."""
        if variant_name not in cls.FAMILY.variants:
            raise UsageError(
                f"{cls.name} has no variant {variant_name!r}. `rlds-builders list {cls.name}` lists its variants."
            )
        if not (shard_count := cls.FAMILY.variants[variant_name].shard_count):
            raise UsageError(
                f"{cls.FAMILY.format_full_name(variant_name)} is one file and has no shards. Omit "
                f"{format_flag_name('shards')}."
            )
        shard_numbers = parse_shard_selection(shards, shard_count)
        if len(shard_numbers) == shard_count:
            return variant_name or None
        range_labels = (
            f"{start}-{stop - 1}" if stop > start + 1 else str(start)
            for start, stop in find_consecutive_ranges(np.array(shard_numbers))
        )
        config_name = (
            f"{variant_name}_shards_{'+'.join(range_labels)}" if variant_name else f"shards_{'+'.join(range_labels)}"
        )
        if len(config_name) > _MAX_CONFIG_NAME_LENGTH:
            raise UsageError(
                f"{format_flag_name('shards')} produces a directory name of {len(config_name)} characters; "
                f"expected at most {_MAX_CONFIG_NAME_LENGTH}. Select fewer ranges."
            )
        return config_name

    @classmethod
    def _parse_config_name(cls, config_name: str) -> tuple[str, list[int] | None]:
        """Return the variant name in `config_name` and its shard numbers, which are None if all shards are selected."""
        match = None if config_name in cls.FAMILY.variants else _SHARD_SUBSET_PATTERN.fullmatch(config_name)
        variant = match and cls.FAMILY.variants.get(match["variant"] or UNNAMED_VARIANT)
        if match and variant and variant.shard_count:
            return match["variant"] or UNNAMED_VARIANT, parse_shard_selection(match["shards"], variant.shard_count)
        return config_name, None

    @classmethod
    def get_builder_config(cls, name: str, version: Any = None) -> Any:
        return (
            tfds.core.BuilderConfig(name)
            if cls._parse_config_name(name)[1]
            else super().get_builder_config(name, version)
        )

    def _info(self) -> Any:
        declaration = self.FAMILY.declaration
        return tfds.core.DatasetInfo(
            builder=self,
            description=declaration.description,
            homepage=declaration.homepage,
            citation=declaration.citation,
            license=declaration.license or None,
        )

    def download_and_prepare(self, *, download_config: Any = None, **options: Any) -> None:
        reuse_mode = tfds.download.GenerateMode.REUSE_DATASET_IF_EXISTS
        if download_config is None or download_config.download_mode == reuse_mode:
            self.require_up_to_date()
        elif download_config.download_mode.overwrite_dataset:  # TFDS deletes the entire directory in this mode.
            require_replaceable_directory(as_path(self.data_dir), "rlds")
        super().download_and_prepare(download_config=download_config, **options)

    def is_prepared(self) -> bool:
        """Return whether the dataset is built and up to date. `tfds.load` calls `download_and_prepare` only if not."""
        return super().is_prepared() and not self._describe_change()

    def require_up_to_date(self) -> None:
        """Raise `UsageError` if the YAML file or the input files changed after the dataset in `data_dir` was built.

        TFDS reuses any dataset with the same name and version, so such a change would otherwise be ignored.
        """
        if change_description := self._describe_change():
            raise UsageError(
                f"{self.data_dir} was built before {change_description}. Increase `version` in "
                f"{self.FAMILY.path.name}, or rebuild the dataset with `rlds-builders build --overwrite`."
            )

    def _describe_change(self) -> str | None:
        """Describe what changed in the YAML file or input files after `data_dir` was built, or return None."""
        manifest_file = as_path(self.data_dir) / MANIFEST_FILE
        origin = typed_json.read_json(manifest_file)["origin"] if manifest_file.exists() else {}
        if origin.get(_DECLARATION_KEY, self._declaration_digest) != self._declaration_digest:
            return f"{self.FAMILY.path} changed its file, options or metadata"
        locations = self._resolve_locations() if _VERSIONS_KEY in origin else []
        # Versions are comparable only for the locations that were read, and those files may have been deleted since.
        if (
            stored_digest := origin.get(_VERSIONS_KEY, {}).get(_hash_locations(locations))
        ) and variant_files.can_read_directly(locations):
            return (
                None
                if stored_digest == self._hash_file_versions(locations)
                else f"{locations[0]}{' or another shard' * (len(locations) > 1)} changed"
            )
        return None

    def _hash_file_versions(self, locations: list[str]) -> str:
        return _compute_digest(variant_files.list_file_versions(locations, as_path(self.data_dir_root)))

    @property
    def _declaration_digest(self) -> str:
        """A digest of the variant's `file`, `shard_count`, `format`, `options` and `metadata`.

        `base_url` is included only if it is local.
        """
        variant = self.FAMILY.variants[self._parse_config_name(self.builder_config_name or UNNAMED_VARIANT)[0]]
        base_url = self.FAMILY.declaration.base_url
        file_settings = ["" if is_url(base_url) else base_url, variant.file, variant.shard_count, variant.format]
        settings = [sorted(mapping.items()) for mapping in (variant.options, variant.metadata)]
        return _compute_digest([file_settings, settings])

    def _source(self, dl_manager: Any) -> Source:
        variant_name, shard_numbers = self._parse_config_name(self.builder_config_name or UNNAMED_VARIANT)
        variant = self.FAMILY.variants[variant_name]
        locations, execution = self._resolve_locations(dl_manager), Execution(self.workers)
        version_digests = (
            {_hash_locations(locations): self._hash_file_versions(locations)}
            if variant_files.can_read_directly(locations)
            else {}
        )
        try:
            if self._source_path is not None:
                source = variant_files.open_path(self._source_path, variant, execution, shards=shard_numbers)
            else:
                source = variant_files.open_locations(locations, variant, dl_manager, execution)
        except UsageError as error:
            raise UsageError(
                f"{self.FAMILY.path}: {f'variants.{variant_name}: ' if variant_name else ''}{error}"
            ) from None
        added_metadata = {key: value for key, value in variant.metadata.items() if key not in source.info.metadata}
        # `origin` does not depend on whether the host, a mirror or a local copy was read.
        origin = {"name": Path(variant.file).name, "options": variant.options, "added_metadata": list(added_metadata)}
        digests = {_DECLARATION_KEY: self._declaration_digest, _VERSIONS_KEY: version_digests}
        provenance = source.info.provenance.replace(origin=source.info.provenance.origin | origin | digests)
        self.notes = [
            *map(variant_files.add_option_advice, source.info.diagnostics.notes),
            *(f"Skipped {reason}" for reason in source.info.diagnostics.skipped),
        ]
        return source.with_info(metadata=source.info.metadata | variant.metadata, provenance=provenance)

    def _resolve_locations(self, dl_manager: Any = None) -> list[str]:
        """Return each file's path or URL. The precedence is `source`, `mirror`, `dl_manager.manual_dir`, `base_url`."""
        if self._source_path is not None:
            return [str(as_path(self._source_path))]
        variant_name, shard_numbers = self._parse_config_name(self.builder_config_name or UNNAMED_VARIANT)
        variant = self.FAMILY.variants[variant_name]
        file_names = variant_files.list_file_names(variant, shard_numbers)
        declared_locations = [resolve_location(self.FAMILY.base_location, file) for file in file_names]
        if self._mirror is not None:
            return variant_files.locate_in_mirror(str(self._mirror), variant, file_names)
        if not is_url(declared_locations[0]):
            return declared_locations
        if mirror := os.environ.get(MIRROR_VARIABLE):
            return variant_files.locate_in_mirror(mirror, variant, file_names)
        return (
            dl_manager and variant_files.locate_in_manual_directory(dl_manager, variant, file_names)
        ) or declared_locations


def _compute_digest(tree: Any) -> str:
    return hashlib.sha256(repr(tree).encode()).hexdigest()[:16]


def _hash_locations(locations: list[str]) -> str:
    return _compute_digest([location if is_url(location) else os.path.realpath(location) for location in locations])


def _restore_builder(family_file: Path, options: dict[str, Any]) -> CatalogBuilder:
    from rlds_builders.catalog.registration import register

    return register(family_file)(**options)
