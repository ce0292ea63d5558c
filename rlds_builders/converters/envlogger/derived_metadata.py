"""Regeneration of `environment_specs` after a transform changed the steps."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.converters.envlogger import specs
from rlds_builders.converters.envlogger.column_decoder import PythonTypes
from rlds_builders.converters.envlogger.encoder import EnvloggerEncoder
from rlds_builders.episodes.headers import CORE_GROUPS
from rlds_builders.episodes.schema import Field, select_by_prefix
from rlds_builders.formats.source import Source


def regenerate_specs(source: Source, execution: Execution) -> Source:
    """Return `source` with each stale spec replaced, or with no specs if `source` has no observation or no action.

    A log's specs may never have matched its values, so the specs are kept unless `info.has_changed_steps` is true.
    """
    if not source.info.has_changed_steps or not specs.flatten_specs(source.info.metadata):
        return source
    metadata = dict(source.info.metadata)
    if (regenerated_specs := _create_specs(source)) is None:
        del metadata[specs.SPECS_KEY]
    else:
        metadata[specs.SPECS_KEY] = metadata[specs.SPECS_KEY] | regenerated_specs
    return source.with_info(metadata=metadata)


def _create_specs(source: Source) -> dict[str, Any] | None:
    """Return the new nested specs of each group, such as `action_spec`, that has a stale spec in `source`."""
    schema = source.schema.as_decoded()
    python_types = PythonTypes(**source.info.provenance.layouts.get("envlogger", {}))
    if (
        nested_specs := EnvloggerEncoder.from_schema(schema, {}, python_types, has_fillers=False).build_specs()
    ) is None:
        return None
    stored_specs = specs.flatten_specs(source.info.metadata)
    actual_specs = specs.flatten_specs({specs.SPECS_KEY: nested_specs})
    valid_specs = {
        path: stored_specs[path]
        for path in stored_specs.keys() & actual_specs.keys() & schema.steps.keys()
        if specs.format_spec(stored_specs[path]) == specs.format_spec(actual_specs[path])
        and _has_valid_bounds(stored_specs[path], schema.steps[path])
    }
    return {
        f"{group}_spec": specs.map_specs(partial(_choose_spec, valid_specs), group, nested_specs[f"{group}_spec"])
        for group in CORE_GROUPS
        if select_by_prefix(schema.steps, group)
        and not select_by_prefix(stored_specs, group).keys()
        == select_by_prefix(actual_specs, group).keys()
        == select_by_prefix(valid_specs, group).keys()
    }


def _choose_spec(valid_specs: Mapping[str, Any], path: str, regenerated_spec: Any) -> Any:
    return valid_specs.get(path, regenerated_spec)


def _has_valid_bounds(spec: Mapping[str, Any], field: Field) -> bool:
    """Return whether the bounds of `spec` still apply to `field`.

    A transform either keeps `field.bounds` valid or clears it. An image is bounded by the range of its dtype.
    """
    bounds = [spec.get("minimum"), spec.get("maximum")]
    if any(bound is None for bound in bounds) or field.image:
        return True
    return field.bounds is not None and all(
        np.all(spec_bound == field_bound) for spec_bound, field_bound in zip(bounds, field.bounds, strict=True)
    )
