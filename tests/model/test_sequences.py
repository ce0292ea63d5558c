"""Runs the state machine. RLDS_BUILDERS_MODEL_SEQUENCES sets the count, and RLDS_BUILDERS_MODEL_SEED the seed."""

import os

import pytest
from hypothesis import Phase, seed, settings
from hypothesis.internal.conjecture import providers
from hypothesis.stateful import run_state_machine_as_test

from tests.model.formats import FORMATS
from tests.model.state_machine import DatasetMachine
from tests.support.formats import WRITABLE_FORMATS

SEQUENCE_COUNT = int(os.environ.get("RLDS_BUILDERS_MODEL_SEQUENCES", "30"))
SEED = int(os.environ.get("RLDS_BUILDERS_MODEL_SEED", "0"))


# After ten examples, Hypothesis mostly generates near duplicates of earlier examples, so many short runs cover more
# cases than one long run.
BATCH_SIZE = 10


@pytest.fixture(autouse=True)
def ignore_local_constants(monkeypatch):
    """Hypothesis also draws the constants of imported modules, so a seed's sequences would depend on earlier tests."""
    monkeypatch.setattr(providers, "_get_local_constants", lambda: providers._EMPTY_CONSTANTS)
    providers.CONSTANTS_CACHE.cache.clear()


@pytest.mark.slow
@pytest.mark.parametrize("batch", range(SEQUENCE_COUNT // BATCH_SIZE))
def test_dataset_agrees_with_model_after_each_operation(batch):
    create_machine = seed(f"{SEED}-{batch}")(lambda: DatasetMachine())
    example_count = BATCH_SIZE + 1  # The first example is the minimal one in every batch.
    # Sequences are short, and shrinking one would take minutes.
    options = settings(max_examples=example_count, stateful_step_count=6, phases=[Phase.generate])
    run_state_machine_as_test(create_machine, settings=options)


def test_model_covers_every_writable_format():
    assert sorted(FORMATS) == sorted(WRITABLE_FORMATS)
