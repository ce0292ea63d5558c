"""Defaults for LIBERO's demos, both the original files and those that OpenVLA's script regenerates."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from rlds_builders.configuration.config_model import ConfigFile
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import Array, Field, Schema
from rlds_builders.errors import UsageError
from rlds_builders.formats.metadata_merge import MERGED_KEY
from rlds_builders.formats.source import Source
from rlds_builders.option_syntax import format_flags
from rlds_builders.transforms.field_rules import FieldInput, InstructionRule

# LIBERO's generator always writes this HDF5 attribute, and OpenVLA's regeneration script never does.
_SIGNATURE_ATTRIBUTE = "problem_info"
_SIGNATURE_FIELDS = {"observation/agentview_rgb", "observation/ee_states", "observation/gripper_states"}
_FILE_NAME_PATTERN = re.compile(r"(?:[A-Z_]+_SCENE\d+_)?(\w+)_demo(?:\.\w+)?")


def apply_defaults(config: ConfigFile, source: Source) -> ConfigFile:
    """Return `config` with LIBERO's `rotate` and `shift` where they are unset, if `source` is LIBERO data."""
    signature_flags = collect_signature_flags(source.info.metadata)
    has_original_layout = (
        source.info.provenance.layouts and not config.function and source.schema.steps.keys() >= _SIGNATURE_FIELDS
    )
    if not (config.benchmark or (config.profile == "openx" and has_original_layout and True in signature_flags)):
        return config
    config_updates: dict[str, Any] = {"benchmark": "libero"}
    if not config.benchmark:
        config_updates["description"] = (
            f"{config.description} Detected LIBERO's demos by the attribute {_SIGNATURE_ATTRIBUTE}.".lstrip()
        )
    if all(settings.rotate is None and settings.flip is None for settings in (config.images, *config.steps.values())):
        config_updates["images"] = config.images.model_copy(update={"rotate": 180})
    if "shift" not in config.model_fields_set and True in signature_flags:
        if False in signature_flags:
            raise UsageError(
                f"{source.path}: the dataset mixes two alignments: LIBERO's original files, which have the "
                f"attribute {_SIGNATURE_ATTRIBUTE}, store the observation after each action, and files without "
                "the attribute store the observation before it; expected one alignment. Convert the files of "
                "each alignment separately, then merge the results."
            )
        config_updates["shift"] = [
            "action",
            "states*",
            "dones*",
        ]  # Patterns, because the config may have dropped these fields.
    return config.model_copy(update=config_updates)


def collect_signature_flags(metadata: Mapping[str, Any]) -> set[bool]:
    """Return the set of booleans that tell, for each file in `metadata`, whether it has `problem_info`.

    Directories and merged datasets nest the metadata that differs between their files, so the search is recursive.
    """
    if _SIGNATURE_ATTRIBUTE in metadata:
        return {True}
    file_metadata, merged_metadata = metadata.get("files"), metadata.get(MERGED_KEY)
    nested_metadata = [
        *(file_metadata.values() if isinstance(file_metadata, dict) else ()),
        *(merged_metadata if isinstance(merged_metadata, list) else ()),
    ]
    return {
        flag for entry in nested_metadata if isinstance(entry, dict) for flag in collect_signature_flags(entry)
    } or {False}


class LiberoInstructionRule(InstructionRule):
    """A rule for each step's instruction that falls back to the task in the LIBERO file name."""

    def __init__(self, source: Source, schema: Schema) -> None:
        super().__init__(schema)
        self._id_input = FieldInput("episode_id", source.schema.episode["episode_id"], is_step_field=False)
        self._path = source.path
        self._source_file_name = source.info.provenance.origin.get("name", source.path.name)

    def list_required_inputs(self, requested_field: Field) -> list[FieldInput]:
        return [*self.inputs, self._id_input]

    def compute_column(self, batch: EpisodeBatch, requested_field: Field, per_step: bool, threads: int) -> Array:
        texts, episode_ids = (
            super().compute_column(batch, requested_field, per_step, threads),
            self._id_input.get_column(batch, per_step),
        )
        for episode_id in np.unique(episode_ids[texts == ""]):
            file_name = PurePosixPath(episode_id).parent.name or self._source_file_name
            if not (match := _FILE_NAME_PATTERN.fullmatch(file_name)):
                raise UsageError(
                    f"{self._path}: expected an instruction, or a file name such as open_the_drawer_demo.hdf5, "
                    f"found the file name {file_name}. Pass {format_flags(instruction='TEXT')}."
                )
            texts[(episode_ids == episode_id) & (texts == "")] = match[1].replace("_", " ")
        return texts
