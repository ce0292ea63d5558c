"""The sink that writes one robomimic file."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from rlds_builders.converters.arrays.demo_export_source import list_native_fields
from rlds_builders.converters.arrays.demo_scan import get_json_text
from rlds_builders.converters.arrays.hdf5_serialization import (
    build_group_contents,
    decode_contents,
    remove_rate_fields,
    write_declared_rate,
)
from rlds_builders.converters.arrays.original_demos import (
    can_omit_manifest,
    get_original_splits,
    has_all_original_demos,
)
from rlds_builders.converters.d4rl import hdf5_repack
from rlds_builders.converters.robomimic import MASK_FIELDS, MASKS, TOTAL, demo_file, demo_keys
from rlds_builders.converters.robomimic.control_frequency import update_control_frequency
from rlds_builders.converters.robomimic.demo_file import DATA
from rlds_builders.converters.robomimic.derived_metadata import list_mask_fields
from rlds_builders.converters.robomimic.export_reader import compute_digest, scan_demo_file
from rlds_builders.converters.robomimic.source import RobomimicSource
from rlds_builders.converters.robomimic.split_masks import VALIDATION_SPLITS, compute_split_masks
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import count_actions
from rlds_builders.episodes.schema import Array, select_by_prefix
from rlds_builders.formats.export_manifest import MANIFEST_KEY, ExportManifest
from rlds_builders.formats.key_aliases import ENDING_KEYS, EPISODE_INSTRUCTION_PATH
from rlds_builders.formats.patch import Patch, WriteMismatchError
from rlds_builders.formats.serial_sink import SerialSink
from rlds_builders.formats.sink import WriteTask
from rlds_builders.formats.source import ScannedSource
from rlds_builders.storage.hdf5_groups import GroupContents, write_group
from rlds_builders.storage.hdf5_writing import open_writable_file

_STAGING_NAME = "demos.hdf5"
_GYM_ENVIRONMENT_TYPE = 2  # The value of `type` in `env_args` for a Gym environment.


class RobomimicSink(SerialSink):
    """Writes one robomimic file. A dataset that is an unchanged robomimic file is restored exactly.

    Any other dataset also gets what robomimic's loader requires: `dones`, `num_samples`, `total`, `env_args`, and masks
    that list only its demos.
    """

    _should_compress = False

    @classmethod
    def create_append_sink(cls, target: Path, source: ScannedSource) -> Self:
        sink = cls(target, source)
        # Keep the compression that robomimic's scripts apply with `--compress`.
        sink._should_compress = hdf5_repack.has_compressed_arrays(target)
        return sink

    def __init__(self, target: Path, source: ScannedSource) -> None:
        super().__init__(target, source)
        self.schema = source.schema.as_decoded()
        self._layout = source.info.provenance.layouts.get("robomimic", {})
        original_demos, original_indices = self._layout.get("demos", []), source.index.headers["index"]
        self._is_original = has_all_original_demos(source, original_demos)
        self._demo_layouts = [
            original_demos[original_index] if self._is_original else {"name": f"demo_{index}"}
            for index, original_index in enumerate(original_indices)
        ]
        self._key_map = demo_keys.create_demo_key_map(self.schema, self._layout, self._is_original)
        self._mask_fields = list_mask_fields(self.schema)
        fps = source.schema.fps
        self._updated_arguments = update_control_frequency(source.info.metadata, fps)
        self.notes += [f"control_freq in {key} is now {fps:g}, the dataset's rate." for key in self._updated_arguments]
        self._declared_fps = fps if self._updated_arguments or not self._is_original else None
        self._stored_key_map = remove_rate_fields(self._key_map) if self._declared_fps else self._key_map

    def begin(self, stage: Path) -> None:
        with open_writable_file(stage / _STAGING_NAME, create=True) as file:
            file.create_group(DATA)

    def write_blocks(self, blocks: Iterable[EpisodeBatch], stage: Path) -> list[tuple[Patch, list[Array]]]:
        """Append `blocks` to the file in `stage`.

        Return each batch's patch and its episodes' membership in each mask.
        """
        batch_results, key_map = [], self._stored_key_map
        with open_writable_file(stage / _STAGING_NAME) as file:
            data_group = file[DATA]
            for batch in blocks:
                rollouts, headers = [], self.source.index.headers[batch.indices]
                for episode, header in zip(batch.split(), headers, strict=True):
                    demo_layout = self._demo_layouts[episode.indices[0]]
                    contents = self._build_contents(episode, header, demo_layout)
                    write_group(data_group, demo_layout["name"], contents)
                    rollouts.append(
                        key_map.build_rollout(decode_contents(contents), demo_layout["name"], header, self.schema, {})
                    )
                stored_batch = key_map.assemble_stored_batch(rollouts, batch.indices, self.schema)
                patch = Patch.from_difference(batch, headers, stored_batch, self.schema)
                list_native_fields(key_map, self.schema).validate_patch(batch, patch)
                batch_results.append((patch, [batch.episode[path] for path in self._mask_fields.values()]))
        return batch_results

    def _build_contents(self, episode: EpisodeBatch, header: Any, demo_layout: dict[str, Any]) -> GroupContents:
        """Return the demo group for `episode`, adding `num_samples` and `dones` if robomimic's loader needs them."""
        contents = build_group_contents(episode, header, self._key_map, demo_layout)
        write_declared_rate(contents, self._declared_fps)
        if not self._is_original:
            action_count = int(count_actions(header))
            contents.attributes.setdefault("", {})[demo_keys.NUM_SAMPLES] = np.asarray(action_count, np.int64)
            if not self._layout and not select_by_prefix(contents.arrays, "dones"):
                contents.arrays["dones"] = (
                    (np.arange(action_count) == action_count - 1) & header["terminated"]
                ).astype(np.int64)
        return contents

    def commit(self, written: list[tuple[WriteTask, Any]], stage: Path) -> Path:
        path = stage / _STAGING_NAME
        batch_results = [batch_result for _, task_results in written for batch_result in task_results]
        mask_members = [
            np.concatenate(segments) for segments in zip(*(masks for _, masks in batch_results), strict=True)
        ]
        with open_writable_file(path) as file:
            demo_file.write_metadata(
                file, self._build_metadata(mask_members), self._layout["groups"] if self._is_original else []
            )
        patch = Patch.concatenate_patches([patch for patch, _ in batch_results])
        if not self._can_omit_manifest(path, patch):
            manifest = self._create_verified_manifest(path, patch).dumps()
            with open_writable_file(path) as file:
                file.attrs[MANIFEST_KEY] = manifest
        if self._should_compress:
            return hdf5_repack.to_gzip(
                path, stage / "gzip.hdf5", self.execution.choose_worker_count(path.stat().st_size)
            )
        return path

    def _build_metadata(self, mask_members: list[Array]) -> dict[str, Any]:
        """Return the metadata to write. `mask_members` has one boolean per episode for each of the source's masks."""
        metadata = self.source.info.metadata | self._updated_arguments
        source_masks = dict(zip(self._mask_fields, mask_members, strict=True))
        masks = {} if self._is_original else dict(source_masks)
        if not self._is_original:
            metadata[TOTAL] = count_actions(self.source.index.headers).sum()
            environment_name = metadata.get("environment") or get_json_text(metadata.get("env_spec"), "id") or ""
            metadata.setdefault(
                "env_args",
                json.dumps({"env_name": str(environment_name), "type": _GYM_ENVIRONMENT_TYPE, "env_kwargs": {}}),
            )
            metadata[MASKS] = {}
        if not self._is_original or get_original_splits(self.source) != self._layout["splits"]:
            masks |= self._compute_split_masks(source_masks)
        demo_names = np.array([demo_layout["name"].encode() for demo_layout in self._demo_layouts])
        metadata[MASKS] = metadata.get(MASKS, {}) | {
            environment_name: demo_names[mask] for environment_name, mask in masks.items()
        }
        return metadata

    def _compute_split_masks(self, source_masks: dict[str, Array]) -> dict[str, Array]:
        """Return the masks to add to or replace in `source_masks` to match the splits, and add notes on the changes."""
        splits = self.source.info.splits
        masks = compute_split_masks(splits, source_masks, len(self.source))
        if changed_names := [
            name for name, mask in source_masks.items() if not np.array_equal(mask, masks.get(name, mask))
        ]:
            self.notes.append(f"These masks were updated to match the splits: {', '.join(changed_names)}.")
        if len(names := [name for name in splits if name in VALIDATION_SPLITS]) > 1:
            self.notes.append(f"The mask valid is the union of the splits {' and '.join(names)}.")
        return masks

    def _can_omit_manifest(self, path: Path, patch: Patch) -> bool:
        """Return whether the file at `path` reproduces the dataset without an export manifest."""
        open_without_manifest = partial(RobomimicSource, path, execution=self.execution)
        return self._is_original and can_omit_manifest(
            self.source, patch, ["robomimic"], [MASK_FIELDS, EPISODE_INSTRUCTION_PATH], open_without_manifest
        )

    def _create_verified_manifest(self, path: Path, patch: Patch) -> ExportManifest:
        """Return the export manifest for the file at `path`, after checking its `dones` against the episode headers."""
        file = demo_file.read_demo_file(path)
        scans = scan_demo_file(file, self.execution)
        demo_names = [demo_layout["name"] for demo_layout in self._demo_layouts]
        if not self._layout and set(ENDING_KEYS).isdisjoint(self._key_map.steps.values()):
            terminated_by_name = {scan.location.id: scan.terminated for scan in scans}
            headers = self.source.index.headers
            if [terminated_by_name.get(name) for name in demo_names] != (
                headers["terminated"] & (count_actions(headers) > 0)
            ).tolist():
                raise WriteMismatchError(
                    f"{self.destination}: the exported `dones` do not match the episodes' `terminated` flags. "
                    "This is a bug in rlds-builders. Report it, and choose another output format."
                )
        return self.build_export_manifest(
            patch,
            file.metadata,
            {"demos": demo_names, "plan": vars(self._stored_key_map), "digest": compute_digest(file, scans)},
        )

    def usage(self) -> list[str]:
        return [f"import h5py; h5py.File({str(self.destination)!r})"]
