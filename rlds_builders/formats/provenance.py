"""`Provenance`, the origin and change history that is stored with a dataset."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from rlds_builders.errors import DataError

FORMAT_VERSION = 3
# In an entry of `Provenance.changes`, the key whose value lists each encoded camera's lossy codec.
LOSSY_VIDEO_KEY = "lossy_video"
_STORED_FIELDS = ("layouts", "intact", "origin", "changes")


@dataclass(frozen=True)
class Provenance:
    """The origin of a dataset and the changes to it. A format reads only its own entry in `layouts`.

    Shuffling preserves all fields. Filtering clears `intact`. Merging also drops each layout that the datasets do not
    share, and mapping drops every layout.
    """

    # By format: the key names and dtypes of the original, so that an export can reproduce them.
    layouts: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Whether the dataset has exactly the original's episodes, unchanged.
    intact: bool = True
    # The original's `format`, its file `name` and the `options` that it was read with.
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The changes that the user requested, oldest first.
    changes: list[Any] = dataclasses.field(default_factory=list)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def to_tree(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **{name: getattr(self, name) for name in _STORED_FIELDS}}

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> Self:
        if tree["format_version"] > FORMAT_VERSION:
            raise DataError(
                f"the dataset was written in format version {tree['format_version']}, and this release reads "
                f"up to version {FORMAT_VERSION}. Upgrade rlds-builders."
            )
        return cls(**{name: tree[name] for name in _STORED_FIELDS})
