import gc
import os
import random
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.browser import browser as browser
from tests.support.hub import hub as hub
from tests.support.s3 import s3 as s3

INTEGRATION_FIXTURES = {"browser", "dask_flags", "hub", "mirror_server", "s3", "server_url"}

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

settings.register_profile(
    "seeded", derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # Before `-m` deselects tests.
def pytest_collection_modifyitems(config, items):
    mark_integration_tests(items)
    if seed := os.environ.get("RLDS_BUILDERS_SWEEP_SEED"):
        deselected_items = choose_deselected_cases(items, seed)
        config.hook.pytest_deselected(items=list(deselected_items))
        items[:] = [item for item in items if item not in deselected_items]


def choose_deselected_cases(items, seed):
    """Return two thirds of the cases of each test in `items` that has the marker `sweep`, chosen by `seed`."""
    cases_by_test = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sweep"):
            cases_by_test[item.function].append(item)
    rng = random.Random(seed)
    return {item for cases in cases_by_test.values() for item in rng.sample(cases, 2 * len(cases) // 3)}


def mark_integration_tests(items):
    """Mark as integration tests the `items` that use one of `INTEGRATION_FIXTURES`, directly or by a parameter."""
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if INTEGRATION_FIXTURES & {*item.fixturenames, *(value for value in parameters if isinstance(value, str))}:
            item.add_marker(pytest.mark.integration)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection spends a second on the objects of TensorFlow and PyTorch.


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def samples():
    """The directory of public sample files, which are not part of the project."""
    if not os.environ.get("RLDS_BUILDERS_SAMPLES"):
        pytest.skip("RLDS_BUILDERS_SAMPLES is not set to a directory of sample files")
    return Path(os.environ["RLDS_BUILDERS_SAMPLES"]).resolve()


@pytest.fixture(params=["single_scan", "partitioned_scan"])
def scan_mode(request, monkeypatch):
    """Run the test twice: with a single scan, and with the partitioned scan that large datasets use."""
    if request.param == "partitioned_scan":
        monkeypatch.setattr("rlds_builders.building.execution.MIN_PARALLEL_BYTES", 0)
