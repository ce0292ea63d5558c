"""The mapping between Minari's keys and field paths, and the details that an export needs to reproduce a dataset."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rlds_builders.converters.minari.episode_store import FIELD_BY_KEY
from rlds_builders.episodes.schema import rename_top_group
from rlds_builders.formats.key_aliases import map_key_to_path

LAYOUT_KEY = "minari"  # The key in `Provenance.layouts`.
# Namespace metadata is stored under this key of `Provenance.layouts`, not in the dataset metadata, so that a copy of
# the dataset in another directory compares equal.
NAMESPACES_KEY = "minari-namespaces"
_KEY_BY_FIELD = {path: key for key, path in FIELD_BY_KEY.items()}


@lru_cache(maxsize=4096)
def to_field_path(key: str) -> str:
    return map_key_to_path(key, FIELD_BY_KEY)


def to_minari_key(path: str) -> str:
    return rename_top_group(path, _KEY_BY_FIELD)


@dataclass(frozen=True)
class MinariLayout:
    """How the original Minari dataset stored its arrays and attributes."""

    stored_types: dict[str, tuple[str, tuple[int, ...]]]  # The dtype and row shape of nonstandard rewards and flags.
    as_json: dict[str, str]  # The names of the attributes whose fields contain JSON text, by path.
    statics: list[str]  # The attributes that were stored as arrays in the episode's group.
    has_infos: bool

    def to_tree(self) -> dict[str, Any]:
        return {
            "spelled": self.stored_types,
            **{name: value for name, value in vars(self).items() if name != "stored_types"},
        }

    @staticmethod
    def from_tree(tree: dict[str, Any]) -> "MinariLayout":
        return MinariLayout(tree["spelled"], tree["as_json"], tree["statics"], tree["has_infos"])
