"""Reading a user's edits of the ending columns of a table export."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.flags import as_flags
from rlds_builders.episodes.headers import has_ending_fields
from rlds_builders.formats.export_manifest import ExportManifest


def apply_edited_endings(file: Any, column_names: Mapping[str, str], manifest: ExportManifest) -> None:
    """Update `manifest` for each episode whose `ending/terminated` or `ending/truncated` was edited in `file`.

    Every sink reads the ending from the episode headers, which would otherwise keep the exported values.
    """
    headers = manifest.patch.headers
    bounds = columns.compute_bounds(headers["length"])
    for ending in ("terminated", "truncated") if has_ending_fields(manifest.schema) else ():
        column_name, row_offset, is_edited = column_names[f"ending/{ending}"], 0, np.zeros(len(headers), bool)
        for group_index in range(file.num_row_groups):
            flags = as_flags(
                column_name, file.read_row_group(group_index, [column_name], use_threads=False)[column_name].to_numpy()
            )
            episode_indices = np.searchsorted(bounds, np.arange(row_offset, row_offset + len(flags)), side="right") - 1
            is_edited[episode_indices[flags != headers[ending][episode_indices]]] = True
            row_offset += len(flags)
        if is_edited.any():
            headers[ending] ^= is_edited
            manifest.patch.episode[f"ending/{ending}"] = np.arange(len(headers)), headers[ending].copy()
            manifest.provenance = manifest.provenance.replace(intact=False)
