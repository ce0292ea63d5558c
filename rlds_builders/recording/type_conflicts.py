"""Resolution of type conflicts in `infos`, so that a conflict does not interrupt the environment.

The first type class of a field, such as "number" or "text", keeps the field's name. Each other type class is stored in
a sibling field with a suffix.
"""

from collections.abc import Mapping

from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import CORE_GROUPS
from rlds_builders.episodes.schema import Field, Schema, is_in_group
from rlds_builders.episodes.type_suffixes import TYPE_SEPARATOR, add_type_suffix, get_type_class
from rlds_builders.errors import DataError

GROUP_TYPE_CLASS = "group"


class TypeClassConflictError(DataError):
    """A value's `type_class` differs from that of the earlier values of its field."""

    def __init__(self, message: str, type_class: str = "") -> None:
        super().__init__(message)
        self.type_class = type_class


def rename_conflicting_fields(
    batch: EpisodeBatch, episode_schema: Schema, dataset_schema: Schema
) -> tuple[EpisodeBatch, Schema]:
    """Return `batch` and `episode_schema` with the fields renamed whose type class differs in `dataset_schema`."""
    renames = _plan_renames(episode_schema.steps, dataset_schema.steps) | _plan_renames(
        episode_schema.episode, dataset_schema.episode
    )
    if not renames:
        return batch, episode_schema

    def rename_path(path: str) -> str:
        old_prefix = next((old_prefix for old_prefix in renames if is_in_group(path, old_prefix)), None)
        return path if old_prefix is None else renames[old_prefix] + path.removeprefix(old_prefix)

    step_columns, episode_columns = (
        {rename_path(path): column for path, column in entries_by_path.items()}
        for entries_by_path in (batch.steps, batch.episode)
    )
    step_fields, episode_fields = (
        {rename_path(path): field for path, field in entries_by_path.items()}
        for entries_by_path in (episode_schema.steps, episode_schema.episode)
    )
    if len(step_columns) + len(episode_columns) < len(batch.steps) + len(batch.episode):
        return batch, episode_schema  # Two fields would get the same path. `promote_schema` reports the conflict.
    schema = Schema(step_fields, episode_fields, frozenset(map(rename_path, episode_schema.tuples)))
    return EpisodeBatch(batch.lengths, step_columns, episode_columns, batch.indices), schema


def _plan_renames(episode_fields: Mapping[str, Field], dataset_fields: Mapping[str, Field]) -> dict[str, str]:
    """Return the new path of each conflicting field or group of `episode_fields`, and of its masks.

    `dataset_fields` determines which type class keeps the name without a suffix.
    """
    renames: dict[str, str] = {}
    for path, field in episode_fields.items():
        if (
            (dataset_fields.get(path) == field and TYPE_SEPARATOR not in path)
            or field.keys
            or is_in_group(path, *CORE_GROUPS, "present")
        ):
            continue
        names = path.split("/")
        for prefix in ("/".join(names[: depth + 1]) for depth in range(len(names))):
            type_class = str(_get_type_class_at(episode_fields, prefix))
            base_path = prefix.removesuffix(add_type_suffix("", type_class))
            stored_type_class = _get_type_class_at(dataset_fields, base_path)
            new_prefix = base_path if stored_type_class == type_class else add_type_suffix(base_path, type_class)
            if stored_type_class and new_prefix != prefix:
                renames |= {prefix: new_prefix, f"present/{prefix}": f"present/{new_prefix}"}
                break
    return renames


def _get_type_class_at(fields: Mapping[str, Field], path: str) -> str | None:
    if path in fields:
        return get_type_class(fields[path])
    return GROUP_TYPE_CLASS if any(other_path.startswith(f"{path}/") for other_path in fields) else None
