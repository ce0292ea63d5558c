"""The assignment of a dataset's fields to Minari's arrays and attributes."""

import re
from contextlib import suppress

from rlds_builders.converters.lazy_cameras import LazyCameras
from rlds_builders.converters.minari import spaces
from rlds_builders.converters.minari.episode_attributes import ATTRIBUTE_PREFIX
from rlds_builders.converters.minari.episode_store import CORE_KEYS, FILLER_MARKER_ATTRIBUTE, FLAG_KEYS
from rlds_builders.converters.minari.export_layout import MinariExportLayout
from rlds_builders.converters.minari.layout import LAYOUT_KEY, MinariLayout, to_field_path, to_minari_key
from rlds_builders.converters.minari.metadata import SPACE_BY_KEY
from rlds_builders.episodes.headers import FLAG_FIELDS, RECORDED
from rlds_builders.episodes.schema import BYTES, TEXT, Field, Schema, get_mask_path, is_in_group, select_by_prefix
from rlds_builders.errors import DataError
from rlds_builders.formats.source import ScannedSource
from rlds_builders.storage.hdf5_groups import is_valid_hdf5_path

MAX_ATTRIBUTE_BYTES = 32 << 10  # HDF5's limit is 64 KiB.
_RESERVED_KEYS = (*CORE_KEYS, "episode_id", "source")  # Minari's Arrow reader adds an `episode_id` column.
_RESERVED_ATTRIBUTES = ("id", "total_steps", FILLER_MARKER_ATTRIBUTE)
_BOOL_FIELD = Field("bool")


class MinariExportPlan:
    """The array or attribute that each field of `source` is written to.

    Observations, actions, rewards and infos use Minari's keys. Other step fields become extra arrays, which Minari
    ignores. A field with no array or attribute is stored in the export manifest.
    """

    def __init__(self, source: ScannedSource, container: str) -> None:
        self._source = source
        self.is_hdf5 = container == "hdf5"
        layout_tree = source.info.provenance.layouts.get(LAYOUT_KEY)
        self.is_from_minari = layout_tree is not None
        self.layout = MinariLayout.from_tree(layout_tree) if layout_tree else MinariLayout({}, {}, [], has_infos=True)
        self.notes: list[str] = []
        self.paths: dict[str, str | None] = {}
        self.fields: dict[str, Field] = {}  # The field as it is written, by key.
        self.names: dict[str, tuple[str, ...]] = {}  # The nested names, by key.
        self.spaces: dict[str, str] = {}  # The dataset's stored spaces that match its data, by key.
        self.stored_types = dict(self.layout.stored_types) if self.is_hdf5 else {}
        self.tuples = set(map(to_minari_key, source.schema.tuples))
        image_keys = [image_key for key in SPACE_BY_KEY for image_key in self._add_space_arrays(key)]
        # `jpeg_encoding` applies to all images or none. Existing JPEGs are copied, and images are never encoded here.
        self.jpeg_encoding = bool(image_keys) and all(self.fields[key].codec == "jpeg" for key in image_keys)
        self._add_rewards_and_flags()
        self._add_unmapped_fields()
        for key, field in select_by_prefix(self.fields, *SPACE_BY_KEY, "infos").items():
            if not (self.jpeg_encoding and key in image_keys):
                self.fields[key] = field.replace(codec=None)
        self.tuples = set(filter(self._has_contiguous_indices, self.tuples))
        step_fields = source.schema.steps | {path: self.fields[key] for key, path in self.paths.items() if path}
        self.schema = Schema(step_fields, source.schema.episode, source.schema.tuples)
        self.cameras = LazyCameras(source.schema, self.schema)
        self.lazy_keys = {key: path for key, path in self.paths.items() if path and path in self.cameras.fields}
        self.ragged_keys = {key for key, field in self.fields.items() if field.is_ragged}
        self.attributes = self._choose_attributes()
        restorable_attributes = {
            name: path for name, path in self.attributes.items() if self._can_restore_attribute(name, path)
        }
        write_only_names = [name for name in self.attributes if name not in restorable_attributes]
        # After an append or merge, Minari data can have episodes with no final observation and no ending. The export
        # drops the last action of such an episode, so it must be marked as truncated.
        headers = source.index.headers
        has_unmarked_endings = bool(
            ((headers["final"] != RECORDED) & ~headers["terminated"] & ~headers["truncated"]).any()
        )
        self.export_layout = MinariExportLayout(
            self.paths,
            restorable_attributes,
            write_only_names,
            marks_cuts=has_unmarked_endings or not self.is_from_minari,
        )

    def _add_array(self, key: str, path: str | None, field: Field) -> None:
        self.paths[key], self.fields[key], self.names[key] = path, field, tuple(key.split("/"))

    def _add_space_arrays(self, key: str) -> list[str]:
        """Add the arrays under `key`, "observations" or "actions", and return the keys that Minari treats as images."""
        for path, field in select_by_prefix(self._source.schema.steps, to_field_path(key)).items():
            if spaces.can_describe_field(field) and _is_valid_minari_path(path):
                self._add_array(to_minari_key(path), path, field)
            else:
                self.notes.append(
                    f"No Minari space describes {path} ({field}), so only rlds-builders can read it back."
                )
        if not select_by_prefix(self.fields, key):
            self._add_array(key, None, Field("int64"))
            self.notes.append(
                f"Minari requires {key}, but the dataset has no compatible field, so zeros are written and "
                "marked as synthesized."
            )
        fields, space_json = select_by_prefix(self.fields, key), self._source.info.metadata.get(SPACE_BY_KEY[key])
        with suppress(DataError):
            space = spaces.parse_space(space_json, key)
            has_slash = any("/" in name for leaf in space.leaves.values() for name in leaf.names)
            if spaces.is_space_compatible(space, fields, not self.is_from_minari) and not (has_slash and self.is_hdf5):
                return self._reuse_space(key, str(space_json), space)
        if space_json is not None:
            self.notes.append(f"The stored {SPACE_BY_KEY[key]} does not describe the data, so one was inferred.")
        return [leaf_key for leaf_key, field in fields.items() if spaces.is_inferred_as_image(field)]

    def _reuse_space(self, key: str, space_json: str, space: spaces.MinariSpace) -> list[str]:
        """Use `space`, serialized as `space_json`, for `key`. Return the keys that Minari treats as images."""
        self.spaces[key] = space_json
        self.tuples = {group for group in self.tuples if not is_in_group(group, key)} | space.tuples
        for leaf_key, leaf in space.leaves.items():
            self.names[leaf_key] = leaf.names
            if leaf.kind == "Discrete" and not self.is_hdf5:
                self.stored_types[leaf_key] = self.fields[leaf_key].dtype, ()
        return [leaf_key for leaf_key, leaf in space.leaves.items() if leaf.is_image]

    def _add_rewards_and_flags(self) -> None:
        step_fields = self._source.schema.steps
        reward_field = step_fields.get("reward")
        if reward_field and reward_field.is_dense and reward_field.row_bytes:
            self._add_array("rewards", "reward", reward_field)
            if reward_field.shape == (1,):
                self.stored_types["rewards"] = reward_field.dtype, ()
        else:
            self._add_array("rewards", None, Field("float32"))
            self.notes.append(
                "Minari requires rewards, but the dataset has no compatible field, so zeros are written and "
                "marked as synthesized."
            )
        for key in FLAG_KEYS:
            self._add_array(
                key, key if self.is_from_minari and step_fields.get(key) == _BOOL_FIELD else None, _BOOL_FIELD
            )

    def _add_unmapped_fields(self) -> None:
        step_fields = self._source.schema.steps
        # If `is_from_minari`, `discount` was derived from the flags, so it needs no array.
        handled_paths = {*self.paths.values(), *FLAG_FIELDS, *["discount"] * self.is_from_minari}
        for path, field in step_fields.items():
            if path not in handled_paths and not is_in_group(path, "present") and self._can_store_field(path, field):
                self._add_array(self._choose_array_key(path), path, field)
        # An array's row count encodes its presence mask, except under `CORE_KEYS`, where Minari requires all rows.
        implied_mask_paths = {
            get_mask_path(path) for key, path in self.paths.items() if path and not is_in_group(key, *CORE_KEYS)
        }
        for path, field in select_by_prefix(step_fields, "present").items():
            if not (path in implied_mask_paths and field == _BOOL_FIELD) and self._can_store_field(path, field):
                self._add_array(path, path, field)

    def _can_store_field(self, path: str, field: Field) -> bool:
        if field.is_ragged:
            return _is_valid_minari_path(path) and not field.is_string and not field.codec
        return _is_valid_minari_path(path) and (self.is_hdf5 or 0 not in field.shape)

    def _choose_array_key(self, path: str) -> str:
        if self.is_from_minari:
            key = path.removeprefix("source/")
        else:
            key = f"source/{path}" if is_in_group(path, *_RESERVED_KEYS) else path
        if key == "infos":
            return "infos/value"  # Minari requires infos to be a dict.
        field = self._source.schema.steps[path]
        return f"source/{key}" if is_in_group(key, "infos") and field.codec and None in field.shape else key

    def _has_contiguous_indices(self, group: str) -> bool:
        """Return whether the members of `group` are 0 to n - 1, which is false if a tuple member has no array."""
        member_names = {key[len(group) + 1 :].split("/")[0] for key in select_by_prefix(self.paths, group)}
        return bool(member_names) and member_names == set(map(str, range(len(member_names))))

    def _choose_attributes(self) -> dict[str, str]:
        """Return the paths of the episode fields that are written as attributes, by attribute name."""
        path_by_name = {}
        for path, field in select_by_prefix(self._source.schema.episode, ATTRIBUTE_PREFIX.rstrip("/")).items():
            name = self.layout.as_json.get(path) or path.removeprefix(ATTRIBUTE_PREFIX)
            if name in self.layout.statics or path in self.layout.as_json:
                is_storable = name != "seed" or not self.is_hdf5
            elif is_in_group(name, "seed"):  # Minari casts the seed to int.
                is_storable = name == "seed" and "int" in field.dtype and not field.shape
            else:
                is_storable = not field.codec and field.dtype != BYTES and field.row_bytes <= MAX_ATTRIBUTE_BYTES
            if is_storable and _is_valid_minari_path(name) and not is_in_group(name, *_RESERVED_ATTRIBUTES):
                path_by_name[name] = path
        return path_by_name

    def _can_restore_attribute(self, name: str, path: str) -> bool:
        """Return whether the attribute `name` restores the episode field `path` without the export manifest."""
        field = self.schema.episode[path]
        is_simple = (field.is_dense and field.row_bytes > 0) or (field.dtype == TEXT and not field.shape)
        return (
            is_simple
            and path == ATTRIBUTE_PREFIX + name
            and name not in self.layout.statics
            and path not in self.layout.as_json
        )


def _is_valid_minari_path(path: str) -> bool:
    """Return whether `path` is usable as a key. A name such as `_index_0` would be read back as a tuple member."""
    return is_valid_hdf5_path(path) and not re.search(r"/_index_[0-9]+(/|$)", path)
