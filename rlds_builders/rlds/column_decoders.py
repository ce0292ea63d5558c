"""`rb.decoders`: a TFDS decoder that decodes the steps of an episode one column at a time.

If any field needs decoding, TFDS calls a function for each step, and that call dominates the read time.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from rlds_builders.episodes.schema import nest_by_keys
from rlds_builders.errors import UsageError
from rlds_builders.formats.key_options import KeyOption, is_ignored, require_matches, to_pattern_list
from rlds_builders.rlds.features import MAX_COLUMN_ROW_BYTES

KeyPath = tuple[str, ...]

_TENSOR_FEATURES = (tfds.features.Tensor, tfds.features.Scalar)
_PASSTHROUGH_FEATURES = (tfds.features.Text, tfds.features.ClassLabel, tfds.features.BBoxFeature)


def decoders(fields: KeyOption = None, *, ignore: KeyOption = None, steps: Any = None) -> dict[str, Any]:
    """Return `decoders` for `tfds.load` or `as_dataset` that produce the same steps as the default, but faster.

    `fields` lists the step fields or groups to include, and `ignore` those to exclude, such as `"infos"`. `steps` has
    your own TFDS decoders for some fields, nested like the steps. With `steps=tfds.decode.SkipDecoding()`, the steps
    are a dict of columns, in which images stay encoded.
    """
    return {"steps": _StepsDecoder(to_pattern_list(fields), to_pattern_list(ignore), steps or {})}


class _StepsDecoder(tfds.decode.Decoder):
    def __init__(self, fields: Sequence[str], ignore: Sequence[str], user_decoders: Any) -> None:
        super().__init__()
        self._fields, self._ignore = ([path.removeprefix("steps/") for path in paths] for paths in (fields, ignore))
        self._returns_columns = isinstance(user_decoders, tfds.decode.SkipDecoding)
        self._user_decoders = {} if self._returns_columns else user_decoders
        if not isinstance(self._user_decoders, Mapping):
            raise UsageError(f"decoders: steps must be a dict of decoders or SkipDecoding(), not {user_decoders!r}.")

    def decode_example(self, serialized_example: Any) -> Any:
        import tensorflow as tf

        columns, per_step_decoders = {}, {}
        for keys, feature, user_decoder in self._select_fields():
            columns[keys] = _get_nested_value(serialized_example, keys)
            if user_decoder is not None or (decoded_column := _decode_column(columns[keys], feature)) is None:
                per_step_decoders[keys] = tfds.features.FeaturesDict({"value": feature}), user_decoder
            else:
                columns[keys] = decoded_column

        if self._returns_columns:
            return _nest_values(columns)
        if not per_step_decoders:  # `unbatch` is faster than `from_tensor_slices`, but its cardinality is unknown.
            set_cardinality = tf.data.experimental.assert_cardinality(
                tf.shape(next(iter(columns.values())), tf.int64)[0]
            )
            return tf.data.Dataset.from_tensors(_nest_values(columns)).unbatch().apply(set_cardinality)

        def decode_step(step: Any) -> Any:
            values = {keys: _get_nested_value(step, keys) for keys in columns}
            # Only a `FeaturesDict` can decode a `Sequence`.
            for keys, (wrapper_feature, user_decoder) in per_step_decoders.items():
                values[keys] = wrapper_feature.decode_example(
                    {"value": values[keys]}, decoders={"value": user_decoder}
                )["value"]
            return _nest_values(values)

        steps = tf.data.Dataset.from_tensor_slices(_nest_values(columns))
        return steps.map(decode_step, num_parallel_calls=tf.data.AUTOTUNE)

    def decode_example_np(self, serialized_example: Any) -> Any:
        """Decode `serialized_example` for `tfds.data_source`, which decodes each step lazily."""
        selected_fields = self._select_fields()
        steps_feature = tfds.features.Dataset(_nest_values({keys: feature for keys, feature, _ in selected_fields}))
        columns = _nest_values({keys: _get_nested_value(serialized_example, keys) for keys, _, _ in selected_fields})
        if self._returns_columns:
            raise UsageError(
                "decoders: steps=SkipDecoding() is supported only with tf.data. Omit it for a data source."
            )
        return steps_feature.decode_example_np(
            columns, _nest_values({keys: user_decoder for keys, _, user_decoder in selected_fields})
        )

    def _select_fields(self) -> list[tuple[KeyPath, Any, Any]]:
        """Return the key path, the feature and the user's decoder of each selected field."""
        leaves = [
            ("/".join(leaf[0]), leaf) for leaf in _iter_leaf_features(self.feature.feature, self._user_decoders, ())
        ]
        for option, option_patterns in (("fields", self._fields), ("ignore", self._ignore)):
            require_matches("decoders", option, option_patterns, [path for path, _ in leaves])
        include_patterns = self._fields or ["*"]
        selected_fields = [
            leaf for path, leaf in leaves if is_ignored(path, include_patterns) and not is_ignored(path, self._ignore)
        ]
        if not selected_fields:
            raise UsageError(
                f"decoders: fields={self._fields} and ignore={self._ignore} select no step field. Add a pattern to "
                "fields, or remove one from ignore."
            )
        return selected_fields


def _iter_leaf_features(feature: Any, user_decoders: Any, keys: KeyPath) -> Iterator[tuple[KeyPath, Any, Any]]:
    if not isinstance(feature, tfds.features.FeaturesDict) or not isinstance(user_decoders, Mapping | None):
        yield keys, feature, user_decoders
        return
    user_decoders = user_decoders or {}
    if unknown_names := sorted(user_decoders.keys() - feature.keys()):
        raise UsageError(
            f"decoders: there is no step field {'/'.join((*keys, unknown_names[0]))}. The keys of steps at this "
            f"level must be among {sorted(feature.keys())}."
        )
    for name, member in feature.items():
        yield from _iter_leaf_features(member, user_decoders.get(name), (*keys, name))


def _decode_column(column: Any, feature: Any) -> Any:
    """Return the decoded `column`, or None if `feature` must be decoded per step.

    That applies to images, to variable shapes, and to rows larger than `MAX_COLUMN_ROW_BYTES`.
    """
    import tensorflow as tf

    if type(feature) not in _TENSOR_FEATURES:
        return column if type(feature) in _PASSTHROUGH_FEATURES else None
    if (encoding := feature.to_json_content().encoding) == "none":
        return column
    if None in feature.shape or math.prod(feature.shape) * np.dtype(feature.np_dtype).itemsize > MAX_COLUMN_ROW_BYTES:
        return None
    raw_bytes = tf.io.decode_compressed(column, "ZLIB") if encoding == "zlib" else column
    # `decode_raw` supports neither uint64 nor uint32.
    signed_dtype = {tf.uint64: tf.int64, tf.uint32: tf.int32}.get(feature.tf_dtype)
    values = tf.io.decode_raw(raw_bytes, signed_dtype or feature.tf_dtype)
    return tf.reshape(
        tf.bitcast(values, feature.tf_dtype) if signed_dtype else values, [tf.size(column), *feature.shape]
    )


def _get_nested_value(tree: Any, keys: KeyPath) -> Any:
    return _get_nested_value(tree[keys[0]], keys[1:]) if keys else tree


def _nest_values(values_by_keys: Mapping[KeyPath, Any]) -> dict[str, Any]:
    return nest_by_keys(values_by_keys.items())
