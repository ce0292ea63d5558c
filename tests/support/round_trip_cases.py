"""Datasets that every format must round-trip."""

import numpy as np

from rlds_builders.episodes.headers import ABSENT, RECORDED
from rlds_builders.episodes.rollout import Rollout
from rlds_builders.episodes.schema import NUMERIC_DTYPES, Field
from tests.support import datasets
from tests.support.datasets import FLAT_FIELDS, make_random_source

METADATA = {
    "algorithm": "SAC",
    "policy": {"weight": np.arange(6, dtype=np.float32).reshape(2, 3), "name": np.bytes_(b"tanh")},
    "scores": [1.5, float("inf")],
    "seed": 2**64 - 1,
    "nothing": None,
}
NESTED_FIELDS = {
    "observation/state": Field("float64", (2,)),
    "observation/arm/0": Field("int64"),
    "observation/arm/1": Field("float32", (2, 2)),
    "observation/pixels": Field("uint8", (32, 32, 3), image=True),
    "observation/text": Field("text"),
    "action": Field("int64"),
    "reward": Field("float64"),
    "infos/success": Field("bool"),
}


def make_extreme_values_source():
    floats = np.array([0.1, 1 + 2**-40, 1e300, -0.0, np.nan])
    steps = {"observation": floats[:, None], "action": floats[:4].astype(">f8").astype("f8"), "reward": floats[1:]}
    steps["infos/half"] = np.array([0x7C01, 0x8000, 1, 0x7BFF, 0x3555], np.uint16).view(np.float16)
    steps["infos/wide"] = np.array([0, 1, 2**63, 2**64 - 1, 2**53 + 1], np.uint64)
    steps["infos/depth"] = np.arange(5 * 20 * 20, dtype=np.uint16).reshape(5, 20, 20) * 32
    return datasets.make_source_from_rollouts([Rollout("awkward", 5, RECORDED, steps, truncated=True)])


def make_missing_fields_source():
    def make_rollout(index, infos, episode_values):
        steps = {"observation": np.arange(4.0)[:, None], "action": np.ones((3, 1)), "reward": np.ones(3)}
        return Rollout(str(index), 4, RECORDED, steps | infos, episode_values, terminated=True, invalid=index == 1)

    return datasets.make_source_from_rollouts(
        [
            make_rollout(0, {"infos/short": np.arange(3)}, {}),
            make_rollout(1, {"infos/short": np.arange(3)}, {"episode_metadata/seed": np.uint64(0)}),
            make_rollout(2, {"infos/rare": np.ones(4)}, {"episode_metadata/seed": np.uint64(2**64 - 1)}),
        ]
    )


ROUND_TRIP_CASES = {
    "counter": datasets.make_counter_source,
    "every ending": lambda: make_random_source(
        metadata=METADATA, episode={"episode_metadata/score": Field("float32", (2,))}
    ),
    "every dtype": lambda: make_random_source(
        FLAT_FIELDS | {f"infos/{dtype}": Field(dtype, (2,)) for dtype in NUMERIC_DTYPES}
    ),
    "awkward numbers": make_extreme_values_source,
    "nested": lambda: make_random_source(NESTED_FIELDS, tuples=["observation/arm"]),
    "strings": lambda: make_random_source(FLAT_FIELDS | {"action": Field("text"), "infos/blob": Field("bytes")}),
    "partly present": make_missing_fields_source,
    "demos": lambda: make_random_source(
        {"observation/state": FLAT_FIELDS["observation"], "action": FLAT_FIELDS["action"]},
        [(ABSENT, False, False)] * 4,
        action_counts=[3, 1, 2, 5],
        splits={"train": [0, 2, 3], "val": [1]},
    ),
    "own discounts": lambda: make_random_source(FLAT_FIELDS | {"discount": Field("float64")}),
}
