"""Encoding video."""

from tests.support.cli_runner import build_subprocess_env, run_python

ENCODE_SCRIPT = """
import hashlib
import os
import sys
import numpy as np
from rlds_builders.episodes.schema import Field
from rlds_builders.episodes.video_writing import ENCODERS, encode_rgb_frames

y, x, channel = np.ogrid[:224, :224, :3]
frames = np.array([128 + 90 * np.sin(x / 7 + t / 9 + channel) * np.cos(y / 5 + t / 13) for t in range(10)], np.uint8)
for codec in ENCODERS:
    with encode_rgb_frames(frames, Field("uint8", frames.shape[1:], image=True), codec, 30, 1) as segment:
        print(codec, hashlib.sha256(b"".join(map(bytes, segment.packets))).hexdigest())
"""


def test_encode_rgb_frames_is_independent_of_uninitialized_memory():
    # MALLOC_PERTURB_ makes glibc fill each new allocation with the complement of its value.
    outputs = {
        run_python(ENCODE_SCRIPT, env=build_subprocess_env(MALLOC_PERTURB_=byte)) for byte in ("1", "128", "255")
    }
    assert len(outputs) == 1 and "h264" in outputs.pop()
