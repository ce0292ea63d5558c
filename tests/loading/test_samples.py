"""The contents of steps, transitions and windows."""

import re

import h5py
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.episodes.headers import ABSENT, RECORDED
from rlds_builders.episodes.rollout import Rollout
from rlds_builders.episodes.schema import TEXT, Field, flatten_tree
from tests.loading import oracle
from tests.loading.datasets import collect_step_ids, list_all_step_ids, make_step_id_dataset
from tests.loading.oracle import assert_same_samples, count_samples, iter_samples
from tests.support.datasets import (
    ALL_ENDINGS,
    FLAT_FIELDS,
    make_counter_source,
    make_random_source,
    make_source_from_rollouts,
)

frame_stacks = st.sampled_from([None, 1, 3])
memory_budgets = st.sampled_from([1, 1500, "1GB"])


@st.composite
def datasets(draw, fields=FLAT_FIELDS):
    episodes = draw(st.lists(st.tuples(st.sampled_from(ALL_ENDINGS), st.integers(1, 9)), min_size=1, max_size=8))
    endings, action_counts = zip(*episodes, strict=True)
    source = make_random_source(fields, endings, list(action_counts))
    if draw(st.booleans()):
        discounts = source.batch.steps["discount"]
        discounts[:] = np.random.default_rng(0).choice([0, 0.5, 1, 1, 1], len(discounts))
    return rb.Dataset(source)


def assert_loader_yields(make_loader, expected, memory):
    expected = list(expected)
    assume(expected)
    unshuffled_batches = list(make_loader(batch_size=5, shuffle=False, memory=memory))
    assert_same_samples(iter_samples(unshuffled_batches), expected, tolerance=1e-6)
    assert count_samples(make_loader(batch_size=4, seed=1, memory=memory)) == count_samples(unshuffled_batches)
    loader = make_loader(memory=memory)
    assert_same_samples(iter_samples([loader.to_arrays()]), expected, tolerance=1e-6)
    reversed_samples = loader.samples().__getitems__(range(len(expected))[::-1])
    assert_same_samples(map(flatten_tree, reversed_samples), expected[::-1], tolerance=1e-6)


@pytest.mark.slow
@given(datasets(), st.booleans(), frame_stacks, memory_budgets)
def test_steps_match_oracle(dataset, include_padding, frame_stack, memory):
    options = {"include_padding": include_padding, "frame_stack": frame_stack}
    assert_loader_yields(
        lambda **loader_options: dataset.steps(**options, **loader_options),
        oracle.iter_steps(dataset, **options),
        memory,
    )


@pytest.mark.slow
@settings(max_examples=100)
@given(
    datasets() | datasets(FLAT_FIELDS | {"next_observation": FLAT_FIELDS["observation"]}),
    st.sampled_from([1, 2, 3, 20]),
    st.sampled_from([0, 0.9, 1]),
    frame_stacks,
    memory_budgets,
)
def test_transitions_match_oracle(dataset, n_step, gamma, frame_stack, memory):
    options = {"n_step": n_step, "gamma": gamma, "frame_stack": frame_stack}
    assert_loader_yields(
        lambda **loader_options: dataset.transitions(**options, **loader_options),
        oracle.iter_transitions(dataset, **options),
        memory,
    )


@pytest.mark.slow
@settings(max_examples=50)
@given(
    datasets() | datasets(FLAT_FIELDS | {"next_observation": FLAT_FIELDS["observation"]}),
    st.sampled_from([1, 3]),
    st.sampled_from([0, 0.9, 1]),
    st.sampled_from(["current", "final"]),
    frame_stacks,
    memory_budgets,
)
def test_transitions_optional_entries_match_oracle(dataset, n_step, gamma, goal, frame_stack, memory):
    options = {"n_step": n_step, "gamma": gamma, "frame_stack": frame_stack}
    expected = oracle.iter_transitions(dataset, **options, include_extras=True, goal=goal)
    options |= {"next_action": True, "returns_to_go": True, "timestep": True, "goals": {goal: 1}}
    assert_loader_yields(lambda **loader_options: dataset.transitions(**options, **loader_options), expected, memory)


@settings(max_examples=10)
@given(
    st.sampled_from([None, "png"]), st.sampled_from(["float16", np.float32, "float64"]), frame_stacks, memory_budgets
)
def test_dtype_and_channels_first_match_oracle(codec, dtype, frame_stack, memory):
    camera = Field("uint8", (4, 6, 3), image=True, codec=codec)
    dataset = rb.Dataset(
        make_random_source({"observation": camera, "grid": Field("int8", (2, 3, 4)), "reward": Field("float16")})
    )
    expected = oracle.format_samples(oracle.iter_steps(dataset, frame_stack=frame_stack), dtype, ["observation"])
    options = {"dtype": dtype, "channels_first": True, "frame_stack": frame_stack}
    assert_loader_yields(lambda **loader_options: dataset.steps(**options, **loader_options), expected, memory)
    assert dataset.steps(**options).fields["observation"].shape[-3:] == (3, 4, 6)


@pytest.mark.slow
@settings(max_examples=100)
@given(
    datasets(),
    st.sampled_from([1, 2, 3, 12]),
    st.integers(1, 4),
    st.sampled_from([("left", None), ("left", 3), ("right", None), (None, None), (None, 2)]),
    st.booleans(),
    frame_stacks,
    memory_budgets,
    st.sampled_from(["zeros", "edge"]),
)
def test_windows_match_oracle(dataset, size, stride, pad_and_chunk, include_padding, frame_stack, memory, fill):
    options = {"stride": stride, "fill": fill, "pad": pad_and_chunk[0], "action_chunk": pad_and_chunk[1]}
    options |= {"include_padding": include_padding, "frame_stack": frame_stack}
    expected = oracle.iter_windows(dataset, size, **options)
    assert_loader_yields(
        lambda **loader_options: dataset.windows(size, returns_to_go=True, **options, **loader_options),
        expected,
        memory,
    )


def get_single_batch(loader):
    (batch,) = loader
    return batch


@pytest.mark.parametrize("format", ["rlds", "d4rl", "minari", "minari-arrow", "envlogger", "robomimic", "rlds-hdf5"])
def test_transitions_are_bit_exact_for_each_format(tmp_path, format):
    output = rb.convert(
        make_counter_source(), tmp_path / ("counter-v0" if "minari" in format else "counter"), to=format
    )
    batch = get_single_batch(rb.open(output, format=format).transitions(seed=0, memory=1))
    counter_values = batch["observation"][:, 0]
    assert sorted(counter_values) == [0, 1, 2, 1000, 2000, 2001, 2002, 2003, 2004]
    assert (batch["reward"] == counter_values + 200 + 2**-40).all()
    assert (batch["action"][:, 0] == counter_values + 100).all()
    assert (batch["next_observation"][:, 0] == counter_values + 1).all()
    assert sorted(counter_values[batch["terminal"]]) == [2, 2004]


def test_transitions_stop_bootstrapping_at_antmaze_terminals(tmp_path):
    with h5py.File(tmp_path / "maze.hdf5", "w") as file:
        file["observations"], file["actions"] = np.zeros((6, 29), "f"), np.ones((6, 8), "f")
        file["rewards"] = file["terminals"] = np.array([0, 0, 1, 1, 1, 0], "f")
        file["timeouts"] = np.arange(6) == 5
    dataset = rb.open(tmp_path / "maze.hdf5")
    batch = get_single_batch(dataset.transitions(gamma=0.5, shuffle=False))
    assert batch["discount"].tolist() == [0.5, 0.5, 0, 0, 0]
    assert batch["terminal"].tolist() == [False, False, True, True, True]
    assert get_single_batch(dataset.transitions(n_step=3, gamma=0.5, shuffle=False))["reward"].tolist() == [
        0.25,
        0.5,
        1,
        1,
        1,
    ]


def test_fields_option_selects_groups_and_episode_fields():
    fields = {"observation/a": Field("float32"), "observation/b/c": Field("int8", (2,)), "infos/note": Field(TEXT)}
    dataset = rb.Dataset(make_random_source(fields | {"action": Field("int64", (1,))}))
    assert list(dataset.steps(fields=["observation/b", "episode_id"]).fields) == ["observation/b/c", "episode_id"]
    batch = get_single_batch(dataset.windows(2, fields=["infos", "action", "episode_index", "mask"], pad="right"))
    assert set(batch) == {"infos", "action", "episode_index", "mask", "timestep"}
    assert (batch["action"].shape[1:], batch["episode_index"].ndim) == ((2, 1), 1)
    assert set(batch["infos"]["note"][~batch["mask"]]) == {""}
    transition_loader = dataset.transitions(fields=["next_observation/a", "reward"])
    assert set(transition_loader.fields) == {"observation/a", "next_observation/a", "action", "discount", "terminal"}
    default_paths = set(dataset.transitions().fields)
    assert set(get_single_batch(dataset.transitions(fields=["infos/note"]))) >= {
        "observation",
        "next_observation",
        "action",
    }
    assert set(dataset.transitions(fields=["infos/note"]).fields) == default_paths | {"infos/note"}


def test_transitions_suggest_map_if_observation_is_missing():
    dataset = rb.Dataset(
        make_source_from_rollouts([Rollout("a", 3, ABSENT, {"mine": np.arange(3.0), "action": np.arange(3.0)})])
    )
    with pytest.raises(rb.UsageError, match=r"require a step field observation\. .*mine") as error:
        dataset.transitions()
    suggested_code = re.search(r"ds\.map.*\)", str(error.value))[0].replace("NAME", "mine")
    batch = get_single_batch(eval(suggested_code, {"ds": dataset}).transitions())
    assert sorted(zip(batch["action"], batch["next_observation"], strict=True)) == [(0, 1), (1, 2)]


def test_windows_move_conflicting_field_under_stored():
    steps = {"action": np.ones(2), "timestep": np.array([7, 8])}
    batch = get_single_batch(
        rb.Dataset(make_source_from_rollouts([Rollout("a", 2, ABSENT, steps)])).windows(2, pad=None)
    )
    assert (batch["timestep"].tolist(), batch["stored"]["timestep"].tolist()) == ([[0, 1]], [[7, 8]])


def test_transitions_move_conflicting_field_under_stored():
    steps = {"observation": np.arange(2.0), "action": np.ones(2), "goal": np.array([7, 8])}
    dataset = rb.Dataset(make_source_from_rollouts([Rollout("a", 2, ABSENT, steps)]))
    batch = get_single_batch(dataset.transitions(fields="goal", goals={"final": 1}))
    assert (batch["goal"].tolist(), batch["stored"]["goal"].tolist()) == ([1], [7])


def test_transitions_include_presence_masks():
    common_steps = {"observation/x": np.arange(3.0), "observation/force": np.array([5.0, 6]), "action": np.ones(2)}
    rollouts = [
        Rollout("a", 3, RECORDED, common_steps | {"reward": np.ones(2)}),
        Rollout("b", 3, RECORDED, common_steps | {"reward": np.ones(1)}),
    ]
    batch = get_single_batch(
        rb.Dataset(make_source_from_rollouts(rollouts)).transitions(n_step=2, shuffle=False, normalize=True)
    )
    assert batch["observation"]["force"].tolist() == [-1, 1, -1, 1]
    assert batch["next_observation"]["force"].tolist() == [0, 0, 0, 0]
    assert batch["present"]["next_observation"]["force"].tolist() == [False] * 4
    assert batch["present"]["reward"].tolist() == [True, True, False, False]


def test_transitions_use_next_observation_stored_in_only_some_episodes():
    steps = {"observation": np.array([1.0, 2]), "action": np.ones(2)}
    rollouts = [
        Rollout("a", 2, ABSENT, steps | {"next_observation": np.array([7.0, 8])}),
        Rollout("b", 2, ABSENT, steps),
    ]
    assert get_single_batch(rb.Dataset(make_source_from_rollouts(rollouts)).transitions(shuffle=False))[
        "next_observation"
    ].tolist() == [
        7,
        8,
        2,
    ]


def test_loader_supports_transitions_but_not_returns_to_go_on_fragments():
    steps = {"observation": np.array([1.0, 2]), "action": np.ones(1), "reward": np.ones(1), "discount": np.array([0.5])}
    dataset = rb.Dataset(
        make_source_from_rollouts([Rollout(name, 2, RECORDED, steps, {"fragment": True}) for name in "ab"])
    )
    batch = get_single_batch(dataset.transitions(n_step=3, gamma=1))
    assert [batch[name].tolist() for name in ("reward", "discount", "next_observation")] == [[1, 1], [0.5] * 2, [2, 2]]
    with pytest.raises(rb.UsageError, match="fragments"):
        get_single_batch(dataset.windows(2, returns_to_go=True))
    with pytest.raises(rb.UsageError, match="fragments"):
        get_single_batch(dataset.transitions(returns_to_go=True))


def test_transitions_of_invalid_episode_are_not_terminal():
    steps = {"observation": np.arange(3.0), "action": np.arange(2), "reward": np.ones(2)}
    batch = get_single_batch(
        rb.Dataset(make_source_from_rollouts([Rollout("a", 3, RECORDED, steps, invalid=True)])).transitions()
    )
    assert batch["terminal"].tolist() == [False, False]


def test_loader_reads_validation_split_only_if_requested(tmp_path):
    path = rb.convert(make_step_id_dataset([2, 2, 2], splits={"train": [0, 1], "val": [2]}), tmp_path / "data").path
    assert sorted(collect_step_ids(rb.open(path).steps())) == list_all_step_ids([2, 2])
    assert sorted(collect_step_ids(rb.open(path, split="val").steps())) == [2000, 2001]
    assert sorted(collect_step_ids(rb.open(path, split="train+val")[::-1].steps())) == list_all_step_ids([2, 2, 2])


def test_loader_is_unaffected_by_mutation_of_batch():
    loader = make_step_id_dataset([4]).windows(2, shuffle=False, pad=None)
    get_single_batch(loader)["action"][:] = -1
    assert get_single_batch(loader)["action"].tolist() == [[0, 1], [1, 2], [2, 3]]


def test_loader_does_not_overwrite_retained_batch():
    loader = make_step_id_dataset([999] * 40).steps(seed=0, epochs=5)
    loader.set_epoch(0)
    copied_actions = [batch["action"].copy() for batch in loader]
    retained_views = [batch["action"][3:] for batch_index, batch in enumerate(loader) if batch_index % 300 == 0]
    assert [values.tolist() for values in retained_views] == [values[3:].tolist() for values in copied_actions[::300]]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda ds: ds.steps(0), "batch_size must be an integer"),
        (lambda ds: ds.steps(fields=["obs"]), "unknown field 'obs'. The available fields are: observation"),
        (lambda ds: ds.steps(fields=[]), "fields is empty"),
        (lambda ds: ds.steps(actor=(0, 2)), "requires a seed"),
        (lambda ds: ds.steps(actor=(2, 2), seed=0), "from 0 to 1"),
        (lambda ds: ds.steps(actor=1, seed=0), "pair"),
        (lambda ds: ds.steps(seed=-1), "seed must"),
        (lambda ds: ds.steps(epochs=0), "epochs must"),
        (lambda ds: ds.steps(memory="lots"), "such as '2GB'"),
        (lambda ds: ds.steps(image_size=(8, 8)), "matches no image field"),
        (lambda ds: ds.steps(fields="action", frame_stack=2), "frame_stack"),
        (lambda ds: ds.steps(dtype="int8"), "dtype must be"),
        (lambda ds: ds.steps(dtype="half precision"), "dtype must be"),
        (lambda ds: ds.steps(transform="flip"), "function of"),
        (lambda ds: ds.steps(transform=lambda sample, rng: None), "must return the sample"),
        (lambda ds: ds.steps(weights=[1]), "2 numbers, one for each episode"),
        (lambda ds: ds.steps(weights=[0, 0]), "not all zero"),
        (lambda ds: ds.steps(normalize={"observation": {"skip": [0]}}), "last axis of observation"),
        (lambda ds: ds.steps(normalize={"observation": {"mask": [0]}}), "must be a method or a dict"),
        (lambda ds: ds.transitions(goals={"past": 1}), "current, future, final, random"),
        (lambda ds: ds.transitions(goals={"future": -1}), "nonnegative"),
        (lambda ds: ds.transitions(goals={"random": 1}, memory=1).samples()[0], r"memory >= \d+; got memory=1\."),
        (lambda ds: ds.windows(2, fill="wrap"), "fill must"),
        (lambda ds: ds.transitions(gamma=99), "from 0 to 1"),
        (lambda ds: ds.transitions(n_step=1.5), "n_step must"),
        (lambda ds: ds.windows(2, pad="both"), "pad must"),
        (lambda ds: ds.windows(2, pad="right", action_chunk=2), "must be 'left' or None"),
        (lambda ds: ds.windows(9, pad=None), "long enough"),
        (lambda ds: ds[:0].steps(), "none of its 0 episodes"),
    ],
)
def test_loader_rejects_invalid_options(call, message):
    with pytest.raises(rb.UsageError, match=message):
        call(make_step_id_dataset([3, 3]))


def test_loader_names_unknown_option():
    with pytest.raises(TypeError, match="batchsize"):
        rb.Dataset(make_counter_source()).steps(batchsize=3)


@pytest.mark.parametrize("name", ["has_next", "last_row_offset"])
def test_transitions_return_a_field_named_like_an_internal_column(name):
    episode = {"observation": np.ones((4, 2)), "action": np.ones((3, 2)), name: np.array([7, 8, 9])}
    assert rb.from_episodes([episode]).transitions(fields=name).to_arrays()[name].tolist() == [7, 8, 9]
