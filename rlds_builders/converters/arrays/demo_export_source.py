"""The source that reads the demos of an HDF5 or robomimic export."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlds_builders.converters.arrays.channel_order import FrameDecoder
from rlds_builders.converters.arrays.demo_scan import DemoScan
from rlds_builders.converters.arrays.demo_source import DemoSource, estimate_demo_sizes
from rlds_builders.converters.arrays.demo_trees import open_hdf5
from rlds_builders.converters.arrays.key_map import KeyMap
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import count_actions
from rlds_builders.episodes.rollout import Rollout
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.formats.export_manifest import ExportManifest
from rlds_builders.formats.patch import NativeFields, count_all_steps, count_observed_steps
from rlds_builders.formats.restored_source import ExportContents, describe_export
from rlds_builders.formats.source_info import SourceCapabilities


def open_exported_demos(
    path: Path, manifest: ExportManifest, scans: Sequence[DemoScan], **attributes: Any
) -> ExportContents:
    """Return the contents of the demos in `scans`, which are in the order of `manifest`.

    `attributes` are passed to `SourceInfo`.
    """
    source = _ExportedDemoSource(path, manifest, scans, attributes)
    return ExportContents(
        source, list_native_fields(source.key_map, manifest.schema, manifest.field_locations.get("longer", ()))
    )


def list_native_fields(key_map: KeyMap, schema: Schema, longer_keys: Collection[str] = ()) -> NativeFields:
    """Return the values of `key_map` that must be readable with plain HDF5: action rows, final observations and
    attributes.

    The arrays at `longer_keys` have an additional row for the final step.
    """
    final_paths = {path for path, key in key_map.steps.items() if key_map.is_next_redundant(path) or key in longer_keys}
    steps = {
        path: count_observed_steps if path in final_paths and f"present/{path}" not in schema.steps else count_actions
        for path in key_map.steps
    }
    return NativeFields(steps, dict.fromkeys(key_map.episode, count_all_steps), allows_gaps=False)


class _ExportedDemoSource(DemoSource):
    """Reads the values that an export stores as plain HDF5, at the locations in `manifest.field_locations`."""

    def __init__(
        self, path: Path, manifest: ExportManifest, scans: Sequence[DemoScan], attributes: Mapping[str, Any]
    ) -> None:
        self._encodings = manifest.field_locations.get("encoded", {})
        decoder = FrameDecoder("bgr" if any(encoding["bgr"] for encoding in self._encodings.values()) else "rgb")
        sizes, capabilities = estimate_demo_sizes(scans, decoder), SourceCapabilities(contains_demos=True)
        info = describe_export(path, manifest, sizes, capabilities=capabilities, **attributes)
        super().__init__(info, scans, KeyMap(**manifest.field_locations["plan"]), open_hdf5, decoder)

    def _is_streamed(self, path: str) -> bool:
        return super()._is_streamed(path) and self.key_map.steps[path] in self._encodings

    def _assemble_batch(self, rollouts: list[Rollout], indices: Array, schema: Schema) -> EpisodeBatch:
        return self.key_map.assemble_stored_batch(rollouts, indices, schema)
