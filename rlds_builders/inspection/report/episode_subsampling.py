"""Selects the episodes that the report can play, and subsamples them to limit the page to a few megabytes."""

from typing import Any

import numpy as np

from rlds_builders.episodes.schema import Array
from rlds_builders.errors import add_error_context
from rlds_builders.formats.source import ScannedSource
from rlds_builders.inspection.report.browser_images import encode_browser_image, iter_step_images, to_data_url
from rlds_builders.inspection.report.episode_data import EpisodeDisplayData, select_spaced_indices

_MAX_EPISODES = 8
_MAX_READ_BYTES = 1 << 30  # Fewer than `_MAX_EPISODES` are included if their total size would exceed this.
_MAX_STEPS = 1000
_MAX_CURVE_POINTS = 25_000  # The maximum number of chart points per episode.
_MAX_FRAMES = 120  # The maximum number of frames per episode, summed over all cameras.
_MAX_FRAME_SIDE = 256
_FRAME_QUALITY = 70


def subsample_episodes(source: ScannedSource, returns: Array | None) -> list[dict[str, Any]]:
    """Return episodes evenly spaced from the highest of `returns` to the lowest, or by index if `returns` is None."""
    indices = np.flatnonzero(source.index.headers["length"] > 0)
    if not len(indices):
        return []
    scores = np.zeros(len(source)) if returns is None else returns
    is_nan = np.isnan(scores[indices])
    ranked_indices = indices[~is_nan][np.argsort(-scores[indices[~is_nan]], kind="stable")]
    excerpt_count = int(np.clip(_MAX_READ_BYTES // source.info.episodes.sizes.mean(), 3, _MAX_EPISODES))
    selected_indices = ranked_indices[
        select_spaced_indices(len(ranked_indices), excerpt_count - bool(is_nan.any()))
    ].tolist()
    selected_indices += indices[is_nan][: excerpt_count - len(selected_indices)].tolist()
    return [_create_excerpt(source, index) for index in selected_indices]


def _create_excerpt(source: ScannedSource, index: int) -> dict[str, Any]:
    episode = EpisodeDisplayData(source, index)
    step_indices = episode.select_steps(int(np.clip(_MAX_CURVE_POINTS // max(1, episode.line_count), 50, _MAX_STEPS)))
    frame_steps = step_indices[
        select_spaced_indices(len(step_indices), max(8, _MAX_FRAMES // max(1, len(episode.cameras))))
    ]

    def encode_frames(path: str) -> list[str]:
        images = iter_step_images(episode.batch.steps[path][frame_steps], episode.cameras[path])
        return [to_data_url(encode_browser_image(image, _FRAME_QUALITY, _MAX_FRAME_SIDE)) for image in images]

    with add_error_context(f"{source.path}: episode {episode.episode_number}"):
        return episode.to_json(step_indices) | {
            "filmed": frame_steps.tolist(),
            "frames": list(map(encode_frames, episode.cameras)),
        }
