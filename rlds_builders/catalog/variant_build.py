"""Variant selection, locking and overwriting for the `build` command, around TFDS's `download_and_prepare`."""

import io
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from rlds_builders.building.commit import commit_output
from rlds_builders.building.dataset_lock import lock_dataset_for_replacement
from rlds_builders.building.overwrite_policy import list_replaceable_files, require_replaceable_directory
from rlds_builders.building.staging_directories import open_staging_root, remove_staging_directory
from rlds_builders.catalog.builder import CatalogBuilder
from rlds_builders.catalog.registration import YAML_SUFFIXES, find_variant, register
from rlds_builders.errors import UsageError
from rlds_builders.rlds.dataset_paths import FEATURES_FILE
from rlds_builders.rlds.feature_parser import parse_features
from rlds_builders.rlds.sink import format_load_calls
from rlds_builders.storage.paths import as_path
from rlds_builders.storage.typed_json import read_json


def select_variants(
    name: str, variant: str | None, requires_single_variant: bool
) -> tuple[type[CatalogBuilder], list[str]]:
    """Return the builder class and the variant names to build for `name`, a dataset name or the path of a YAML file."""
    if name.lower().endswith(YAML_SUFFIXES):
        builder_class = register(name)
        if variant is None:
            if requires_single_variant and len(builder_class.FAMILY.variants) > 1:
                raise UsageError(
                    f"{name} has {len(builder_class.FAMILY.variants)} variants. Pass --variant to specify the one that "
                    "--source contains."
                )
            return builder_class, list(builder_class.FAMILY.variants)
        name = builder_class.name
    builder_class, variant_name = find_variant(name if variant is None else f"{name}/{variant}")
    return builder_class, [variant_name]


def prepare_variant(
    builder_class: type[CatalogBuilder],
    variant: str,
    builder_options: dict[str, Any],
    beam_options: Any,
    overwrite: bool,
) -> str:
    """Build `variant` with the constructor arguments `builder_options`, and return a summary."""
    builder = builder_class(config=variant or None, **builder_options)
    destination, data_root = as_path(builder.data_dir), as_path(builder.data_dir_root)
    download_config = tfds.download.DownloadConfig(try_download_gcs=False, beam_options=beam_options)
    # Reusing a dataset takes no lock, because `destination` may be read-only.
    with lock_dataset_for_replacement(destination) if overwrite or not destination.exists() else nullcontext():
        if not destination.exists():
            _download_and_prepare(builder, data_root, download_config)
        elif overwrite:
            # Build in a staging directory, because TFDS would delete the old dataset before it builds the new one.
            with open_staging_root(destination) as staging_directory:
                require_replaceable_directory(destination, "rlds")
                # Otherwise TFDS would reuse the output of a killed build.
                remove_staging_directory(staging_directory / "new")
                staging_options: dict[str, Any] = builder_options | {"data_dir": str(staging_directory / "new")}
                builder = builder_class(config=variant or None, **staging_options)
                _download_and_prepare(builder, data_root, download_config)
                commit_output(
                    as_path(builder.data_dir),
                    destination,
                    staging_directory,
                    list_replaceable_files(destination, "rlds"),
                )
        elif builder_options["source"] is not None:
            raise UsageError(
                f"{destination} already exists. Pass --overwrite to rebuild it from {builder_options['source']}."
            )
        else:
            builder.require_up_to_date()
            return f"{destination} is already built. Pass --overwrite to rebuild it."
    episode_count = sum(split.num_examples for split in builder.info.splits.values())
    versioned_name = f"{builder_class.FAMILY.format_full_name(builder.builder_config_name or '')}:{builder.version}"
    # Given a versioned name, `tfds.load` does not use `builder_class`, so it does not apply that class's decoders.
    layout = parse_features(read_json(destination / FEATURES_FILE))
    usage_text = "\n  ".join(
        ["Open it with:", *format_load_calls(versioned_name, data_root, builder.info.file_format.value, layout)]
    )
    return "\n".join([*builder.notes, f"Wrote {episode_count:,} episodes to {destination}", usage_text])


def _download_and_prepare(builder: CatalogBuilder, data_root: Path, download_config: Any) -> None:
    if not sys.stderr.isatty():
        tfds.disable_progress_bar()
    with redirect_stdout(io.StringIO()):  # TFDS prints download and dataset sizes, which are unknown here.
        builder.download_and_prepare(download_dir=str(data_root / "downloads"), download_config=download_config)
