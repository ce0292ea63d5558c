"""The kinds of RL Unplugged record: the step alignment of each `RecordKind`, and its detection from a file's keys."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.headers import OUTCOME_GROUPS
from rlds_builders.episodes.schema import is_in_group
from rlds_builders.errors import DataError, UsageError
from rlds_builders.formats.diagnostics import Diagnostic
from rlds_builders.rlds.example_parser import ExampleParser

FIRST, MID, LAST = range(3)  # The values of `step_type`, as in dm_env.
FINAL_OBSERVATION = "next_observation"  # The path of a final observation that is stored under a separate key.


@dataclass(frozen=True)
class RecordKind:
    """The key names and the alignment of one kind of record. A record has one row per discount."""

    name: str
    note: Diagnostic | str
    paths: dict[str, str] = dataclasses.field(default_factory=dict)  # The field path of each key that is renamed.
    has_final_row: bool = True  # Whether the last row has the final observation, and not the last action.
    delayed_fields: tuple[str, ...] = ()  # The fields that are stored in the row of the following observation.
    is_fragment: bool = False
    id_keys: tuple[str, ...] = ()

    def get_field_path(self, key: str) -> str:
        return self.paths.get(key, key.replace(":", "/"))

    @property
    def discount_key(self) -> str:
        return next((key for key, path in self.paths.items() if path == "discount"), "discount")

    @property
    def is_transition(self) -> bool:
        """Whether a record is one row plus the following observation."""
        return FINAL_OBSERVATION in self.paths.values()


ATARI = RecordKind(
    "atari",
    "Read as Atari episodes, which have no final observation: a terminated one ends in a marked filler step.",
    {"observations": "observation", "actions": "action", "unclipped_rewards": "reward", "discounts": "discount"},
    has_final_row=False,
    id_keys=("checkpoint_idx", "episode_idx"),
)
ATARI_TRANSITIONS = RecordKind(
    "atari-transitions",
    "Read as Atari transitions. Each is a fragment of two steps; they are not joined into episodes.",
    {
        "o_t": "observation",
        "a_t": "action",
        "r_t": "reward",
        "d_t": "discount",
        "o_tp1": FINAL_OBSERVATION,
        "a_tp1": "final_action",
    },
    has_final_row=False,
    is_fragment=True,
)
CONTROL = RecordKind(
    "control",
    "Read as Control Suite or Locomotion episodes: rewards and discounts move one step earlier.",
    delayed_fields=("reward", "discount"),
    id_keys=("episode_id",),
)
SEQUENCES = RecordKind(
    "sequences",
    Diagnostic(
        "Read as Control Suite or Locomotion sequences. Each is a fragment, and they may overlap; they are not joined "
        "into episodes. If the records are complete episodes, pass {remedy}.",
        {"kind": "control"},
    ),
    is_fragment=True,
)
RWRL = RecordKind(
    "rwrl",
    "Read as Real-World RL episodes: actions, rewards and discounts move one step earlier.",
    delayed_fields=OUTCOME_GROUPS,
)
DMLAB = RecordKind(
    "dmlab",
    "Read as DeepMind Lab episodes: images change from BGR to RGB.",
    {
        "observations_pixels": "observation/pixels",
        "observations_action": "observation/last_action",
        "observations_reward": "observation/last_reward",
        "actions": "action",
        "rewards": "reward",
        "discounts": "discount",
    },
    id_keys=("episode_id",),
)
_KINDS = {kind.name: kind for kind in (ATARI, ATARI_TRANSITIONS, CONTROL, SEQUENCES, RWRL, DMLAB)}


def get_record_kind(name: str) -> RecordKind:
    if name not in _KINDS:
        raise UsageError(f"kind must be one of {', '.join(_KINDS)}; got {name!r}.")
    return _KINDS[name]


def detect_record_kind(examples: ExampleParser) -> RecordKind:
    """Return the kind of `examples`, the first records of a file. Raise `DataError` if no kind has their keys."""
    keys = examples.get_list_kinds().keys()
    for key, kind in {"o_t": ATARI_TRANSITIONS, "observations_pixels": DMLAB, "observations": ATARI}.items():
        if key in keys:
            return kind
    if any(key.startswith("observation:") for key in keys):
        return RWRL
    if any(is_in_group(key, "observation") for key in keys):
        return CONTROL if _has_complete_episodes(examples) else SEQUENCES
    raise DataError(
        f"expected RL Unplugged records, found the keys {', '.join(sorted(keys)):.300}. RL Unplugged's observation "
        "keys start with observation, or are o_t. Check the path and the format."
    )


def _has_complete_episodes(examples: ExampleParser) -> bool:
    """Return whether `examples` are episodes and not sequences, which have the same step keys but another alignment."""
    keys = examples.get_list_kinds().keys()
    if "discount" in keys:
        discounts = examples.read_floats("discount")[0]
        if np.isnan(discounts[:1]).any():  # No action precedes an episode's first row, so its discount is NaN.
            return True
    if "episodic_reward" in keys or not keys & {"episode_id", "timestamp"}:
        return False
    if "step_type" not in keys:
        return True
    step_types, row_counts = examples.read_floats("step_type")
    return bool((step_types[columns.compute_starts(row_counts)[row_counts > 0]] == FIRST).all())
