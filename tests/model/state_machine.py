"""The state machine. Each rule applies one operation to the product and to the model, and compares the results."""

import functools
import itertools
import json
import random
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from hypothesis import event
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import rlds_builders as rb
from rlds_builders.formats.sink import MIN_TASK_COUNT
from tests.model import model, nondeterministic_results, operations, step_operations
from tests.model.comparison import assert_dataset_matches_model, assert_episodes_match_model, assert_same_episodes
from tests.model.formats import FORMATS
from tests.model.initial_datasets import WRITERS, OriginSpec, create_dataset
from tests.model.model import ExpectedRejectionError, UnspecifiedError

SEEDS = st.integers(0, 999)
CHUNK_SIZES = st.sampled_from([None, 2, None, 3])
ORIGINS = st.one_of(
    st.builds(OriginSpec, st.sampled_from(list(WRITERS)), st.none(), st.booleans(), st.booleans()),
    st.builds(
        OriginSpec, st.sampled_from(list(WRITERS)), st.sampled_from([None, "images"]), st.booleans(), st.booleans()
    ),
    st.builds(
        OriginSpec, st.just("lerobot"), st.sampled_from([None, "images", "video"]), st.just(False), st.just(False)
    ),
)
TARGETS = st.sampled_from(["rlds", "lerobot"]) | st.sampled_from(list(FORMATS))
MERGE_INPUT_KINDS = st.sampled_from(["new", "earlier", "same"])
SLOW_READER_PERIOD = 16
MAX_MERGED_EPISODES = 7


@dataclass(frozen=True)
class MachineState:
    dataset: rb.Dataset
    expected: model.DatasetModel
    # The path and options that were passed to `rb.open`, or None after an operation has created a view.
    open_arguments: tuple[Path, dict] | None = None


def define_rule(**strategies):
    """Return a decorator like Hypothesis's `rule(**strategies)`. `UnspecifiedError` leaves the state unchanged."""

    def decorate_method(method):
        @functools.wraps(method)
        def apply_rule(self, **arguments):
            try:
                method(self, **arguments)
            except UnspecifiedError as error:
                event(f"{method.__name__} skipped: {error}")
            else:
                event(method.__name__)

        return rule(**strategies)(apply_rule)

    return decorate_method


def assert_raises_package_error(operation):
    with pytest.raises(rb.Error) as exception_info:
        operation()
    assert "fault in rlds-builders" not in str(exception_info.value)


def truncate_file(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def describe_fields(dataset):
    """Return the dtype and shape of each field of `dataset` except masks, because a merge treats a missing mask as
    true.
    """
    fields = dataset.schema.get_fields_by_key()
    return {
        path: (field.dtype, field.shape)
        for path, field in fields.items()
        if not path.startswith(("present/", "steps/present/"))
    }


class DatasetMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.counter = itertools.count()
        self.history = []

    def teardown(self):
        self.history.clear()
        self.directory.cleanup()

    @property
    def dataset(self):
        return self.history[-1].dataset

    @property
    def expected(self):
        return self.history[-1].expected

    def create_path(self, name):
        directory = Path(self.directory.name, str(next(self.counter)))
        directory.mkdir()
        return directory / name

    def advance_state(self, dataset, expected, open_arguments=None, is_stored=False):
        """Assert that `dataset` matches `expected`, and make it the current state unless it has no episodes."""
        assert len(dataset) == len(expected.episodes), f"got {len(dataset)} episodes, not {len(expected.episodes)}"
        if expected.episodes:
            self.history.append(
                MachineState(
                    dataset, assert_dataset_matches_model(dataset, expected, is_stored=is_stored), open_arguments
                )
            )

    def apply_operation(self, operation, predict_dataset, open_arguments=None):
        try:
            expected = predict_dataset()
        except ExpectedRejectionError:
            assert_raises_package_error(operation)
        else:
            self.advance_state(operation(), expected, open_arguments)

    def open_path(self, path, expected, **options):
        """Open `path` with `options`. `expected` is the model of the stored episodes, except unreadable ones."""

        def predict_dataset():
            predicted_dataset = model.set_fps(expected, options["fps"]) if options.get("fps") else expected
            predicted_dataset = (
                model.select_splits(predicted_dataset, options["split"].split("+"))
                if options.get("split")
                else predicted_dataset
            )
            return (
                model.split_into_chunks(predicted_dataset, options["split_episodes"])
                if options.get("split_episodes")
                else predicted_dataset
            )

        self.apply_operation(lambda: rb.open(path, workers=1, **options), predict_dataset, (path, options))

    # Reading

    @initialize(origin=ORIGINS, seed=SEEDS, is_corrupt=st.booleans(), split_episodes=CHUNK_SIZES)
    def open_origin(self, origin, seed, is_corrupt, split_episodes):
        self.origin, path = origin, self.create_path("origin")
        expected, episode_files = create_dataset(origin, seed, path)
        if is_corrupt := is_corrupt and bool(episode_files):
            episode_number = seed % (len(episode_files) - 1)
            truncate_file(episode_files[episode_number])
            expected = model.skip_episode(expected, episode_number)
        self.stored_state = MachineState(None, expected, (path, {"skip_bad": is_corrupt}))
        self.open_path(path, expected, skip_bad=is_corrupt, split_episodes=split_episodes)

    @define_rule(split_episodes=CHUNK_SIZES, rate_factor=st.sampled_from([None, 1, None, 2]), seed=SEEDS)
    def reopen_with_options(self, split_episodes, rate_factor, seed):
        (path, options), expected, rng = (
            self.stored_state.open_arguments,
            self.stored_state.expected,
            random.Random(seed),
        )
        split = "+".join(rng.sample(list(expected.splits), rng.randint(0, len(expected.splits)))) or None
        fps = rate_factor and rate_factor * expected.fps
        self.open_path(path, expected, **options, split=split, split_episodes=split_episodes, fps=fps)

    @define_rule(percent=st.sampled_from([50, 30, 75]), uses_option=st.booleans(), seed=SEEDS)
    def slice_split(self, percent, uses_option, seed):
        rng, open_arguments = random.Random(seed), self.history[-1].open_arguments
        name = rng.choice(list(self.expected.splits))
        expressions = [f"{name}[:{percent}%]", f"{name}[{percent}%:]"]
        if open_arguments and uses_option:
            datasets = [
                rb.open(open_arguments[0], workers=1, **open_arguments[1] | {"split": text}) for text in expressions
            ]
        else:
            datasets = [self.dataset[text] for text in expressions]
        split = model.select_splits(self.expected, [name])
        subsets = nondeterministic_results.validate_partition(
            datasets, split, [percent / 100, 1 - percent / 100], is_random=False
        )
        self.advance_state(*rng.choice(list(zip(datasets, subsets, strict=True))))

    # Views

    @define_rule(kind=st.sampled_from(["list", "reversed", "slice", "mask", "function"]), seed=SEEDS)
    def index_dataset(self, kind, seed):
        rng, episodes = random.Random(seed), self.expected.episodes
        indices = rng.sample(range(len(episodes)), max(1, len(episodes) - rng.randint(0, 1)))
        selected_episodes = [episodes[index] for index in sorted(indices)]
        if kind == "list":
            self.advance_state(self.dataset[indices], model.reorder_episodes(self.expected, indices))
        elif kind == "reversed":
            self.advance_state(self.dataset[::-1], model.reorder_episodes(self.expected, range(len(episodes))[::-1]))
        elif kind == "slice":
            index = rng.choice([slice(1, None), slice(-1), slice(None, None, 2)])
            self.advance_state(self.dataset[index], self.expected.with_episodes(episodes[index]))
        elif kind == "mask":
            self.advance_state(
                self.dataset[[episode_model in selected_episodes for episode_model in episodes]],
                self.expected.with_episodes(selected_episodes),
            )
        else:
            filtered_dataset = self.dataset.filter(
                lambda episode: episode["episode_id"] in [episode_model.id for episode_model in selected_episodes]
            )
            self.advance_state(filtered_dataset, self.expected.with_episodes(selected_episodes))

    def call_method(self, call):
        self.apply_operation(
            lambda: getattr(self.dataset, call.method)(**call.arguments),
            lambda: call.predict(self.expected, **call.arguments),
        )

    @define_rule(call=operations.SELECTIONS)
    def select_episodes(self, call):
        self.call_method(call)

    @define_rule(call=operations.VALUE_CLEAN_UPS)
    def clean_values(self, call):
        self.call_method(call)

    @define_rule(call=operations.STEP_CLEAN_UPS)
    def drop_steps(self, call):
        self.call_method(call)

    @define_rule(function=st.sampled_from(list(step_operations.MAPS)))
    def map_episodes(self, function):
        self.advance_state(self.dataset.map(function), step_operations.MAPS[function](self.expected))

    @define_rule(
        method=st.sampled_from(["with_splits", "split", "sample", "val_fraction"]),
        sizes=st.sampled_from([{"train": 0.5, "val": 0.5}, {"train": 0.5, "test": 0.25}, {"val": 0.25, "train": 0.75}]),
        seed=st.none() | SEEDS,
    )
    def split_episodes(self, method, sizes, seed):
        if method == "val_fraction":
            self.require_training_split()
            dataset = rb.configured(self.dataset, val_fraction=0.4)
            expected = nondeterministic_results.validate_holdout_split(dataset, self.expected, 0.4)
            self.advance_state(dataset, nondeterministic_results.validate_episode_order(dataset, expected))
            return
        if method == "sample":
            datasets, sizes, seed = {"train": self.dataset.sample(0.75, seed or 0)}, {"train": 0.75}, 0
        else:
            datasets = self.dataset.split(sizes, seed)
        subsets = nondeterministic_results.validate_partition(
            datasets.values(), self.expected, list(sizes.values()), seed is not None
        )
        if method != "with_splits":
            self.advance_state(datasets["train"], subsets[list(sizes).index("train")])
        elif not all(subset.episodes for subset in subsets):
            assert_raises_package_error(lambda: self.dataset.with_splits(sizes, seed))
        else:
            episodes = [
                replace(episode, split=name)
                for name, subset in zip(sizes, subsets, strict=True)
                for episode in subset.episodes
            ]
            dataset = self.dataset.with_splits(sizes, seed)
            self.advance_state(
                dataset, nondeterministic_results.validate_episode_order(dataset, self.expected.with_episodes(episodes))
            )

    def require_training_split(self):
        if "train" not in self.expected.splits:
            raise UnspecifiedError("there is no training split")

    # Merging

    def choose_merge_input(self, kind, seed):
        if len(self.dataset) > MAX_MERGED_EPISODES:
            raise UnspecifiedError("the result would be slow to compare")
        if kind == "new":
            path = self.create_path("origin")
            expected, _ = create_dataset(self.origin, 1000 + next(self.counter) + seed, path)
            dataset = rb.open(path, workers=1)
            return MachineState(dataset, assert_dataset_matches_model(dataset, expected))
        return self.history[-1] if kind == "same" else random.Random(seed).choice(self.history)

    def predict_merge(self, first_state, second_state):
        if describe_fields(first_state.dataset) != describe_fields(second_state.dataset):
            raise ExpectedRejectionError("the fields differ")
        return model.merge_datasets(first_state.expected, second_state.expected)

    @define_rule(merge_input_kind=MERGE_INPUT_KINDS, seed=SEEDS)
    def merge_datasets(self, merge_input_kind, seed):
        states = [self.history[-1], self.choose_merge_input(merge_input_kind, seed)][:: 1 if seed % 2 else -1]
        self.apply_operation(
            lambda: rb.merge([state.dataset for state in states], workers=1), lambda: self.predict_merge(*states)
        )

    @define_rule(to=TARGETS, merge_input_kind=MERGE_INPUT_KINDS, into=st.sampled_from([None, "val"]), seed=SEEDS)
    def append_episodes(self, to, merge_input_kind, into, seed):
        appended_state = self.choose_merge_input(merge_input_kind, seed)
        self.convert_dataset(to, seed)
        target_state, path = self.history[-1], self.stored_state.open_arguments[0]
        if (
            target_state.expected.declares_fps
            and not appended_state.expected.declares_fps
            and target_state.expected.fps == appended_state.expected.fps
        ):
            appended_state = MachineState(
                rb.open(appended_state.dataset, fps=target_state.expected.fps),
                replace(appended_state.expected, declares_fps=True),
            )
        try:
            self.predict_merge(target_state, appended_state)
        except ExpectedRejectionError:
            assert_raises_package_error(lambda: rb.append(appended_state.dataset, path, into=into, workers=1))
            self.open_path(path, target_state.expected)
            return
        rb.append(appended_state.dataset, path, into=into, workers=1)
        self.history.pop()  # Its files may have been replaced.
        dataset, appended_model = (
            rb.open(path, workers=1),
            appended_state.expected.map_episodes(lambda episode: replace(episode, split=into or episode.split)),
        )
        appended_model = appended_model.map_episodes(
            lambda episode: replace(episode, parent=("appended", episode.parent))
        )
        expected = nondeterministic_results.validate_episode_order(
            dataset, nondeterministic_results.validate_appended_ids(dataset, target_state.expected, appended_model)
        )
        self.check_stored_dataset(path, to, dataset, expected, seed)

    # Writing

    def convert_dataset(self, to, seed, expected=None, **options):
        """Convert the current dataset. `expected` is its model after the changes that `options` request."""
        expected, path = expected or self.expected, self.create_path("data-v0" if "minari" in to else "data")
        source, reading_options = self.history[-1].open_arguments or (self.dataset, {})
        options = reading_options | options
        if to == "lerobot":
            options |= {"fps": expected.fps, "version": (None, "2.1", "3.0")[seed % 3]}
            expected = replace(expected, declares_fps=True)
        path = rb.convert(source, path, to, workers=1, **options).path
        dataset = rb.open(path, workers=1)
        if fraction := options.get("val_fraction"):
            expected = nondeterministic_results.validate_holdout_split(dataset, expected, fraction)
        ordered_model = expected if to == "rlds" else model.undo_shuffle(expected)
        expected = nondeterministic_results.validate_episode_order(
            dataset, ordered_model, is_shuffled=options.get("shuffle") is not None
        )
        self.check_stored_dataset(path, to, dataset, expected, seed)

    def check_stored_dataset(self, path, to, dataset, expected, seed):
        self.advance_state(dataset, model.store_episodes(expected, path), (path, {}), is_stored=True)
        self.stored_state, format = self.history[-1], FORMATS[to]
        if not format.is_slow_to_read or seed % SLOW_READER_PERIOD == SLOW_READER_PERIOD - 1:
            assert_native_episodes(format.read_episodes(path), format.export_dataset(self.expected), to)
            event(f"read {to} independently")

    @define_rule(to=TARGETS, seed=SEEDS)
    def convert_and_verify(self, to, seed):
        source = rb.open(self.dataset, fps=self.expected.fps) if to == "lerobot" else self.dataset
        self.convert_dataset(to, seed)
        verification = rb.verify(source, self.stored_state.open_arguments[0], workers=1)
        assert verification, str(verification)

    @define_rule(to=TARGETS, seed=SEEDS, option=st.sampled_from(["shuffle", "val_fraction", "exclude"]))
    def convert_with_option(self, to, seed, option):
        if option == "exclude":
            episode_numbers = [random.Random(seed).choice(self.expected.numbers)]
            self.convert_dataset(
                to, seed, model.exclude_episodes(self.expected, episode_numbers), exclude=episode_numbers
            )
        elif option == "val_fraction":
            self.require_training_split()
            self.convert_dataset(to, seed, val_fraction=0.4)
        else:
            self.convert_dataset(to, seed, shuffle=seed)

    @define_rule(to=TARGETS, seed=SEEDS)
    def convert_with_marks(self, to, seed):
        rng, tag = random.Random(seed), f"tag{next(self.counter)}"
        marks = {rng.choice(self.expected.numbers): {"verdict": "reject"}} if rng.random() < 0.5 else {}
        episode = rng.choice(self.expected.episodes)
        if episode.number not in marks:
            marks[episode.number] = {"tags": [tag]}
            if all(chunk.step_offset is not None for chunk in self.expected.episodes if chunk.number == episode.number):
                marks[episode.number]["step_tags"] = {tag: [episode.step_offset + rng.randrange(len(episode.steps))]}
        expected, marks_path = model.apply_marks(self.expected, marks), self.create_path("marks.json")
        marks_path.write_text(json.dumps({"episodes": marks}))
        self.convert_dataset(to, seed, expected, marks=marks_path)

    @define_rule(to=TARGETS, seed=SEEDS)
    def read_without_restoring(self, to, seed):
        self.convert_dataset(to, seed)
        path, format = self.stored_state.open_arguments[0], FORMATS[to]
        if not format.export_dataset(self.expected).episodes:
            return
        if format.infers_row_counts and len({isinstance(episode.final, str) for episode in self.expected.episodes}) > 1:
            raise UnspecifiedError("the files' columns have different counts of final-observation rows")
        has_stored_flags = not {"terminated", "truncated", "dones"}.isdisjoint(self.dataset.schema.steps)
        if (
            format.infers_row_counts
            and has_stored_flags
            and any(episode.final != "absent" for episode in self.expected.episodes)
        ):
            raise UnspecifiedError("a flag that the source stored as an ordinary field has one extra row")
        dataset = rb.open(path, restore=False, workers=1)
        expected = format.predict_unrestored_dataset(self.expected, dataset.schema.steps)
        expected = nondeterministic_results.validate_unrestored_dataset(
            dataset, expected, stores_ranks=format.stores_rlds_fields
        )
        # If the format omits steps, another format's totals still count the steps that the export manifest restores.
        if format.keeps_fields and len(expected.steps) == len(self.expected.steps):
            self.advance_state(dataset, expected, (path, {"restore": False}), is_stored=True)
        else:
            assert_episodes_match_model(dataset, expected, has_instructions=format.keeps_fields)

    @define_rule(seed=SEEDS, split_episodes=CHUNK_SIZES)
    def skip_corrupt_shard(self, seed, split_episodes):
        if len(self.expected.episodes) < 2:
            raise UnspecifiedError("no episode would be left")
        if len(self.expected.episodes) > MIN_TASK_COUNT:
            raise UnspecifiedError("a shard would contain several episodes")
        self.convert_dataset("rlds", seed)
        path, expected = self.stored_state.open_arguments[0], self.history.pop().expected
        corrupt_episode = random.Random(seed).choice(expected.episodes)
        shards = sorted(path.glob(f"*-{corrupt_episode.split}.tfrecord-*"))
        assert len(shards) == len(expected.splits[corrupt_episode.split]), "expected one shard for each episode"
        truncate_file(shards[expected.splits[corrupt_episode.split].index(corrupt_episode)])
        self.stored_state = MachineState(
            None, model.skip_episode(expected, corrupt_episode.number), (path, {"skip_bad": True})
        )
        self.open_path(path, self.stored_state.expected, skip_bad=True, split_episodes=split_episodes)


def assert_native_episodes(episodes, expected, reader):
    """Assert that the `episodes` from the independent `reader` match `expected`, with splits in any order."""
    if all("split" in episode for episode in episodes):
        episodes = sorted(episodes, key=lambda episode: episode["split"])
        expected = expected.with_episodes(sorted(expected.episodes, key=lambda episode: episode.split))
    assert_same_episodes(episodes, expected, reader)
