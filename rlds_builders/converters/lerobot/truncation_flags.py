"""Updating a stored `next.truncated` column to match the endings of modified episodes."""

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import count_actions
from rlds_builders.episodes.schema import Array, Field
from rlds_builders.formats.source import ScannedSource
from rlds_builders.transforms.field_rules import FieldRule
from rlds_builders.transforms.projected_source import FieldMapping, project_fields

_TRUNCATED_PATH = "next/truncated"


class _TruncationFlagRule(FieldRule):
    def __init__(self, source: ScannedSource) -> None:
        self.field, self._headers = source.schema.steps[_TRUNCATED_PATH], source.index.headers

    def compute_column(self, batch: EpisodeBatch, requested: Field, per_step: bool, threads: int) -> Array:
        headers, column = self._headers[batch.indices], columns.create_zeros(self.field, int(batch.lengths.sum()))
        action_counts = count_actions(headers)
        column[(batch.starts + action_counts - 1)[headers["truncated"] & (action_counts > 0)]] = True
        return column


def update_truncation_flag(source: ScannedSource) -> ScannedSource:
    """Return `source` with `next/truncated` set at the last action of each truncated episode, if any steps changed."""
    field = source.schema.steps.get(_TRUNCATED_PATH)
    if not (source.info.has_changed_steps and field and field.is_scalar_like):
        return source
    fields = FieldMapping.create_identity(source.schema)
    fields.steps[_TRUNCATED_PATH] = _TruncationFlagRule(source)
    return project_fields(source, fields)
