"""The source that reads an rlds-hdf5 file, or a Kabuki file, which has only step arrays."""

from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.converters.flat_arrays import compute_content_id
from rlds_builders.converters.rlds_hdf5.episode_file import RldsHdf5File
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch, split_into_batches
from rlds_builders.episodes.headers import (
    DISCOUNT_FIELD,
    EPISODE_FIELDS,
    FLAG_FIELDS,
    concatenate_headers,
    create_standard_batch,
    extract_headers,
    has_ending_fields,
    infer_padding,
)
from rlds_builders.episodes.index import estimate_sizes, list_episodes
from rlds_builders.episodes.schema import Array, Schema, select_by_prefix
from rlds_builders.formats.diagnostics import Diagnostics
from rlds_builders.formats.key_options import KeyOption, to_pattern_list
from rlds_builders.formats.source import Source
from rlds_builders.formats.source_info import SourceInfo

_MISSPELLED_DISCOUNT_KEY = "discounnts"  # Kabuki's demo writes this key, and fills it with the rewards.


class RldsHdf5Source(Source):
    def __init__(self, path: Path, *, last_step: str | None = None, ignore: KeyOption = None) -> None:
        self._file = file = RldsHdf5File(path, to_pattern_list(ignore))
        stored_schema, splits = file.schema, file.read_splits()
        self._headers, notes = _read_headers(file, last_step)
        default_step_fields = dict(FLAG_FIELDS)
        if _MISSPELLED_DISCOUNT_KEY in stored_schema.steps and "discount" not in stored_schema.steps:
            default_step_fields["discount"] = DISCOUNT_FIELD
            notes.append(
                f"{_MISSPELLED_DISCOUNT_KEY} is kept as a field, but does not contain discounts. discount is derived "
                "from is_terminal."
            )
        # The fields at `_derived_paths` are not in the file, and are derived from the episode headers.
        self._derived_paths = (default_step_fields.keys() - stored_schema.steps.keys()) | (
            EPISODE_FIELDS.keys() - stored_schema.episode.keys()
        )
        id_fields = (
            select_by_prefix(stored_schema.steps, "observation", "action", "reward")
            if "episode_id" not in stored_schema.episode
            else {}
        )
        id_fields = {file.step_keys[field_path]: field for field_path, field in id_fields.items()}
        self._id_prefix = compute_content_id(file.arrays(), file.offsets.tobytes(), id_fields)
        schema = Schema(default_step_fields | stored_schema.steps, EPISODE_FIELDS | stored_schema.episode)
        info = SourceInfo(
            path,
            schema,
            list_episodes(estimate_sizes(np.diff(file.offsets), schema.step_bytes)).with_headers(self._headers),
            splits=splits,
            metadata=file.metadata,
            diagnostics=Diagnostics.create(notes),
            snapshot=file.snapshot,
        )
        super().__init__(info)

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        stored_batch = self._file.read_batch(indices, schema)
        if not self._derived_paths & {*schema.steps, *schema.episode}:
            return stored_batch
        batch = create_standard_batch(self._headers[indices])
        batch.episode["episode_id"] = columns.to_object_array(f"{self._id_prefix}/{index}" for index in indices)
        return EpisodeBatch(batch.lengths, batch.steps | stored_batch.steps, batch.episode | stored_batch.episode)


def _read_headers(file: RldsHdf5File, last_step: str | None) -> tuple[Array, list[Any]]:
    """Return the episode headers of `file`, and a note if the presence of padding steps was inferred."""
    schema, has_endings = file.schema, has_ending_fields(file.schema)
    # In rlds-hdf5, even an all-zero final observation counts as `RECORDED`, so `required_schema` omits the
    # observations.
    required_schema = schema.select_fields([] if has_endings else ["action", "reward", *FLAG_FIELDS], EPISODE_FIELDS)
    batch_indices = split_into_batches(np.arange(len(file)), estimate_sizes(np.diff(file.offsets), schema.step_bytes))
    headers = concatenate_headers(
        extract_headers(file.read_batch(indices, required_schema), schema) for indices in batch_indices
    )
    if has_endings:
        return headers, []
    headers, note = infer_padding(headers, last_step)
    return headers, [note]
