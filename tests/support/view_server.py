"""Serving `view` from a test, and controlling the order of its responses."""

import json
from contextlib import contextmanager

import numpy as np

from rlds_builders.building.execution import SERIAL_EXECUTION
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.episodes.schema import Field
from rlds_builders.viewer.view_app import ViewApp
from tests.support.browser import serve_app
from tests.support.datasets import FLAT_FIELDS, make_random_source


@contextmanager
def serve_view(source, directory, **options):
    """Yield the URL of a server whose marks are in `directory/marks`, and whose export goes to `directory/out`."""
    with (
        ViewApp(
            source, SERIAL_EXECUTION, directory / "marks", directory / "out", is_check_enabled=False, **options
        ) as view_app,
        serve_app("view", view_app.routes) as url,
    ):
        yield url


def make_source(episode_count=5, fields=FLAT_FIELDS, action_count=20, **options):
    return make_random_source(
        fields, [(RECORDED, True, False)] * episode_count, [action_count] * episode_count, **options
    )


def make_camera_source(camera_count, curve_count=8):
    camera_fields = {
        f"observation/camera_{index}": Field("uint8", (48, 64, 3), image=True) for index in range(camera_count)
    }
    sensor_fields = {f"observation/sensor_{index}": Field("float32", (7,)) for index in range(curve_count)}
    source = make_source(2, {"action": Field("float32", (14,))} | camera_fields | sensor_fields, action_count=5)
    for path in camera_fields:
        source.batch.steps[path][:] = np.arange(64, dtype=np.uint8)[:, None] * 3
    return source


def read_stored_marks(directory):
    """Return the marks in `directory` by episode number, without the keys that identify an episode."""
    episodes = json.loads((directory / "marks").read_text())["episodes"]
    return {
        int(episode_number): {key: value for key, value in marks.items() if key not in ("id", "steps")}
        for episode_number, marks in episodes.items()
    }


def wait_for_step(page, step=0):
    page.locator(".content[aria-busy=false]").get_by_text(f"step {step} of").wait_for()


@contextmanager
def defer_requests(page, url_pattern):
    """Defer the requests of `page` that match `url_pattern` until the context exits."""
    deferred_routes, is_deferring = [], True
    page.route(url_pattern, lambda route: deferred_routes.append(route) if is_deferring else route.continue_())
    yield
    is_deferring = False
    for route in deferred_routes:
        route.continue_()
