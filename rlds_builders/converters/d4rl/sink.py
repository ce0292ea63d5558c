"""The sink that writes a flat file. All arrays are allocated first, so that workers write their rows in place."""

import dataclasses
import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from rlds_builders.converters.d4rl import file_metadata, hdf5_repack
from rlds_builders.converters.d4rl.boundaries import FLAG_KEYS
from rlds_builders.converters.d4rl.layout import BLOB, FIELD_BY_KEY, D4rlArraySpec, D4rlLayout
from rlds_builders.converters.d4rl.native_fields import get_native_fields, has_matching_flags
from rlds_builders.converters.d4rl.source import hash_flags, read_flags
from rlds_builders.converters.flat_arrays import Hdf5Arrays
from rlds_builders.episodes import columns
from rlds_builders.episodes.headers import ABSENT, FLAG_FIELDS, RECORDED
from rlds_builders.episodes.schema import (
    BYTES,
    TEXT,
    Array,
    Field,
    Schema,
    is_in_group,
    rename_top_group,
    select_by_prefix,
)
from rlds_builders.errors import DataError, format_name_list
from rlds_builders.formats.export_manifest import MANIFEST_KEY, ExportManifest
from rlds_builders.formats.patch import Patch, WriteMismatchError
from rlds_builders.formats.sink import Sink, WriteTask
from rlds_builders.formats.source import ScannedSource
from rlds_builders.storage import hdf5
from rlds_builders.storage.hdf5_writing import open_writable_file

_KEY_BY_FIELD = {path: key for key, path in FIELD_BY_KEY.items()}
_VARIABLE_DTYPES = {
    TEXT: h5py.string_dtype(),
    BYTES: h5py.string_dtype("ascii"),
    BLOB: h5py.vlen_dtype(np.uint8),
}
_STAGING_NAME = "arrays.hdf5"
_FLAG_SPEC = D4rlArraySpec(None, "|b1", ())


class D4rlSink(Sink):
    """The sink for a D4RL file: HDF5, or .npz if `target` has that suffix. `compress` enables array compression."""

    @classmethod
    def create_append_sink(cls, target: Path, source: ScannedSource) -> Self:
        return cls(target, source, compress=hdf5_repack.has_compressed_arrays(target))

    def __init__(self, target: Path, source: ScannedSource, *, compress: bool = False) -> None:
        super().__init__(target, source)
        self._compress = compress
        self._is_npz = target.suffix.lower() == ".npz"
        schema = source.schema.as_decoded()
        for group in ("observation", "action"):
            if not select_by_prefix(schema.steps, group):
                raise DataError(
                    f"{source.path}: D4RL requires the step field {group}, which this dataset does not have. "
                    f"Its step fields are: {format_name_list(schema.steps)}. Rename a field to {group}, or "
                    "choose another format."
                )
        layout_tree = source.info.provenance.layouts.get("d4rl")
        layout = D4rlLayout.from_tree(layout_tree) if layout_tree else None
        can_reuse_layout = layout is not None and _is_layout_compatible(layout, schema)
        self.layout = layout if layout and can_reuse_layout else self._create_layout(schema)
        is_in_original_order = np.array_equal(source.index.headers["index"], np.arange(len(source)))
        self._uses_original_flags = can_reuse_layout and source.info.provenance.intact and is_in_original_order
        if not self._uses_original_flags and self.layout.rule not in ("ogbench", "episode_terminals"):
            self.layout = self.layout.with_array("timeouts", self.layout.arrays.get("timeouts", _FLAG_SPEC))
        self._drop_unsupported_fields(schema)
        self._first_rows = columns.compute_bounds(self.layout.count_rows(source.index.headers))
        self._byte_offsets: dict[str, int] = {}

    def _create_layout(self, schema: Schema) -> D4rlLayout:
        array_specs = {"terminals": _FLAG_SPEC}
        for path, field in schema.steps.items():
            if path not in (*FLAG_FIELDS, "discount") and not field.is_ragged:
                array_specs[_get_array_key(path)] = _create_array_spec(path, field)
        headers = self.source.index.headers
        # Training code bootstraps values from `next_observations`, so a missing final observation may be written as
        # zeros only if the episode terminated.
        has_next_observation = (headers["final"] != ABSENT) | headers["terminated"]
        if has_next_observation.all() and (headers["final"] == RECORDED).any():
            for key, spec in select_by_prefix(array_specs, "observations").items():
                array_specs.setdefault(f"next_{key}", dataclasses.replace(spec, path=None))
        if "rewards" not in array_specs and not select_by_prefix(array_specs, "rewards"):
            array_specs["rewards"] = D4rlArraySpec(None, "<f4", ())
            self.notes.append(
                "D4RL requires rewards, but the dataset has none, so zeros are written and marked as synthesized."
            )
        if "observations" not in array_specs:
            self.notes.append(
                "Observations are nested, so they are written as a group of arrays. D4RL's loader requires one array."
            )
        return D4rlLayout(array_specs)

    def _drop_unsupported_fields(self, schema: Schema) -> None:
        """Remove the fields of `schema` that cannot be stored: ragged fields, and variable-length strings in .npz."""
        array_specs = {key: spec for key, spec in self.layout.arrays.items() if spec.is_fixed_size or not self._is_npz}
        self.layout = dataclasses.replace(self.layout, arrays=array_specs)
        stored_paths = {spec.path for spec in array_specs.values()} | {*FLAG_FIELDS, "discount"}
        dropped_fields = {path: field for path, field in schema.steps.items() if path not in stored_paths}
        self.losses = [
            f"field steps/{path}: {field} cannot be stored as a flat array" for path, field in dropped_fields.items()
        ]
        stored_fields = {path: field for path, field in schema.steps.items() if path not in dropped_fields}
        self.schema = Schema(stored_fields, self.source.schema.episode, schema.tuples)

    def begin(self, stage: Path) -> None:
        static_arrays = file_metadata.extract_static_arrays(self.source.info.metadata, self.layout.statics)
        row_count = int(self._first_rows[-1])
        creation_properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        creation_properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        with open_writable_file(stage / _STAGING_NAME, create=True, track_order=True) as file:
            for key in dict.fromkeys([*self.layout.order, *sorted(self.layout.arrays), *static_arrays]):
                if spec := self.layout.arrays.get(key):
                    shape = (row_count, *spec.shape)
                    dtype = _VARIABLE_DTYPES.get(spec.dtype, spec.dtype)
                    if spec.is_fixed_size:
                        self._byte_offsets[key] = _allocate_array(file, key, shape, dtype, creation_properties)
                    else:
                        file.create_dataset(key, shape, dtype)
                elif key in static_arrays:
                    file.create_dataset(key, data=hdf5.to_hdf5_value(static_arrays[key]))
                elif key not in self.layout.statics:
                    file.create_group(key, track_order=True)
            for key, attributes in file_metadata.extract_attributes(self.source.info.metadata).items():
                if key in file and not self._is_npz:
                    hdf5.write_attributes(file[key], attributes)
        _preallocate_file(stage / _STAGING_NAME)

    def write_part(self, part: WriteTask, stage: Path) -> tuple[Patch, dict[str, Array]]:
        """Write the fixed-size arrays of the task `part` in place, in the file in `stage`.

        Return the patch and the variable-length string arrays, which `commit` writes with h5py.
        """
        patches, native_fields = [], get_native_fields(self.layout)
        string_segments_by_key: dict[str, list[Array]] = {
            key: [] for key in self.layout.arrays if key not in self._byte_offsets
        }
        with (stage / _STAGING_NAME).open("r+b") as file:
            for batch in self.read(part):
                headers = self.source.index.headers[batch.indices]
                rows = self.layout.to_rows(batch, headers, self._uses_original_flags)
                patch = Patch.from_difference(batch, headers, self.layout.to_steps(rows, headers), self.schema)
                patches.append(native_fields.validate_patch(batch, patch))
                first_row = int(self._first_rows[batch.indices[0]])
                for key, values in rows.items():
                    if key in string_segments_by_key:
                        string_segments_by_key[key].append(values)
                    elif values.size:
                        file.seek(self._byte_offsets[key] + first_row * values[0:1].nbytes)
                        file.write(np.ascontiguousarray(values).view(np.uint8).data)
        return Patch.concatenate_patches(patches), {
            key: np.concatenate(segments) for key, segments in string_segments_by_key.items()
        }

    def commit(self, written: list[tuple[WriteTask, Any]], stage: Path) -> Path:
        path = stage / _STAGING_NAME
        with open_writable_file(path) as file:
            for task, (_, string_arrays) in written:
                for key, values in string_arrays.items():
                    _write_strings(file[key], int(self._first_rows[task.indices[0]]), values)
        manifest = self._create_manifest_if_needed(
            path, Patch.concatenate_patches([patch for _, (patch, _) in written])
        )
        if self._is_npz:
            return hdf5_repack.to_npz(
                path, stage / "arrays.npz", self._compress, manifest.dumps() if manifest else None
            )
        if manifest:
            with open_writable_file(path) as file:
                file.attrs[MANIFEST_KEY] = manifest.dumps()
        thread_count = self.execution.choose_worker_count(path.stat().st_size)
        return hdf5_repack.to_gzip(path, stage / "gzip.hdf5", thread_count) if self._compress else path

    def _create_manifest_if_needed(self, path: Path, patch: Patch) -> ExportManifest | None:
        """Return the export manifest with `patch`, or None if the file at `path` reproduces the dataset without one."""
        with closing(Hdf5Arrays(path)) as arrays:
            keys = [key for key in arrays.types if key not in self.layout.arrays]
            values = {key: arrays.read_value(key) for key in keys}
            if self._is_npz:
                values = {key: value for key, value in values.items() if hdf5_repack.can_store_in_npz(value)}
            native_metadata = file_metadata.build_metadata(
                values, file_metadata.assign_metadata_paths(values), arrays.read_attributes()
            )
            if not has_matching_flags(self.layout, read_flags(arrays), self.source.index.headers):
                raise WriteMismatchError(
                    "The terminals and timeouts that were written do not match the episode endings. This is a "
                    "bug in rlds-builders. Please report it."
                )
            field_locations = {"layout": self.layout.to_tree(), "flags": hash_flags(read_flags(arrays))}
        manifest = self.build_export_manifest(patch, native_metadata, field_locations)
        provenance = self.source.info.provenance
        fps = manifest.schema.fps
        is_fps_unstored = fps is not None and not np.array_equal(fps, native_metadata.get("fps", 0))
        manifest_only_values = [
            is_fps_unstored,
            manifest.metadata,
            manifest.synthesized_keys,
            provenance.changes,
            provenance.origin.get("options"),
        ]
        manifest_only_values += [provenance.layouts.keys() - {"d4rl"}, manifest.splits.keys() - {"train"}]
        is_detectable = self._is_npz or self.layout.rule != "ogbench"
        return (
            None
            if self._uses_original_flags and patch.is_empty and is_detectable and not any(manifest_only_values)
            else manifest
        )

    def usage(self) -> list[str]:
        path = repr(str(self.destination))
        if self._is_npz:
            return [f"import numpy; numpy.load({path})"]
        return [f"import h5py; h5py.File({path})  # or D4RL's env.get_dataset(h5path=...)"]


def _is_layout_compatible(layout: D4rlLayout, schema: Schema) -> bool:
    """Return whether the arrays of the original `layout` are still exactly the step fields of `schema`."""
    layout_fields = {spec.path: spec.field for spec in layout.arrays.values() if spec.path}
    fields = {path: field for path, field in schema.steps.items() if path not in (*FLAG_FIELDS, "discount")}
    return layout_fields == {path: field.replace(image=False) for path, field in fields.items()}


def _get_array_key(path: str) -> str:
    is_reserved = is_in_group(path, *FIELD_BY_KEY, *FLAG_KEYS, "metadata", "source")
    return f"source/{path}" if is_reserved else rename_top_group(path, _KEY_BY_FIELD)


def _create_array_spec(path: str, field: Field) -> D4rlArraySpec:
    dtype = {TEXT: TEXT, BYTES: BLOB}.get(field.dtype) or np.dtype(field.dtype).str
    return D4rlArraySpec(path, dtype, field.resolve_shape(0))


def _allocate_array(file: h5py.File, key: str, shape: tuple[int, ...], dtype: Any, properties: Any) -> int:
    """Create the contiguous array `key` without filling it, and return its byte offset in `file`."""
    return file.create_dataset(key, shape, dtype, dcpl=properties, fill_time="never").id.get_offset() or 0


def _preallocate_file(path: Path) -> None:
    """Allocate the disk blocks of `path`.

    Linux locks a file during each write, and releases the lock sooner if the blocks are already allocated.
    """
    if sys.platform == "linux":
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)


def _write_strings(dataset: h5py.Dataset, first_row: int, values: Array) -> None:
    if values.size:
        strings: Any = hdf5.to_hdf5_value(values) if isinstance(values.flat[0], str) else values
        dataset.write_direct(strings.astype(dataset.dtype), dest_sel=np.s_[first_row : first_row + len(values)])
