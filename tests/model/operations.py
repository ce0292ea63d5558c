"""The methods of `Dataset` whose result the model predicts, each with its model and a strategy for its arguments."""

from collections.abc import Callable
from dataclasses import dataclass, field

from hypothesis import strategies as st

from tests.model import model, step_operations
from tests.model.initial_datasets import ENDINGS, INSTRUCTIONS


@dataclass(frozen=True)
class MethodCall:
    method: str
    predict: Callable = field(repr=False)
    arguments: dict


def generate_calls(method, predict_function, **arguments):
    return st.builds(MethodCall, st.just(method), st.just(predict_function), st.fixed_dictionaries(arguments))


NUMBERS = st.integers(0, 3)
POSITIONS = {"delta_dims": st.just("none"), "combine": st.none()}
DELTAS = {"delta_dims": st.just("0-1"), "combine": st.sampled_from(["sum", "keep"])}

SELECTIONS = st.one_of(
    generate_calls("exclude", model.exclude_episodes, numbers=st.lists(NUMBERS, min_size=1, max_size=2, unique=True)),
    generate_calls("top_return", model.select_top_return, share=st.sampled_from([0.5, 0.75])),
    generate_calls("filter", model.filter_episodes, min_length=st.integers(1, 3), max_length=st.integers(3, 6)),
    generate_calls("filter", model.filter_episodes, min_return=st.integers(1, 6)),
    generate_calls("filter", model.filter_episodes, ending=st.sampled_from(list(ENDINGS))),
)
VALUE_CLEAN_UPS = st.one_of(
    generate_calls(
        "with_instructions",
        step_operations.set_instructions,
        instructions=st.dictionaries(NUMBERS, st.sampled_from(["stack", *INSTRUCTIONS]), min_size=1, max_size=2),
    ),
    generate_calls(
        "scale_rewards", step_operations.scale_rewards, scale=st.sampled_from([2, 1]), shift=st.sampled_from([-1, 0])
    ),
    generate_calls("invert_gripper", step_operations.invert_gripper),
    generate_calls("binarize_gripper", step_operations.binarize_gripper),
    generate_calls(
        "to_deltas",
        step_operations.convert_to_deltas,
        dims=st.just("0-1"),
        relative_to=st.sampled_from([None, "observation/state"]),
    ),
)
STEP_CLEAN_UPS = st.one_of(
    generate_calls("trim_idle", step_operations.trim_idle, delta_dims=st.sampled_from(["none", "0-1"])),
    generate_calls("drop_noops", step_operations.drop_noops, **POSITIONS),
    generate_calls("drop_noops", step_operations.drop_noops, **DELTAS),
    generate_calls("every", step_operations.keep_every_nth_step, n=st.integers(2, 3), **POSITIONS),
    generate_calls("every", step_operations.keep_every_nth_step, n=st.integers(2, 3), **DELTAS),
)
