"""Video encoding preserves the scheduling policy of the process's threads."""

import os
import sys

import numpy as np
import pytest

from rlds_builders.episodes.schema import Field
from rlds_builders.episodes.video_writing import encode_rgb_frames


@pytest.mark.skipif(sys.platform != "linux", reason="Reads the threads' scheduling policies from /proc")
def test_encode_rgb_frames_enables_no_real_time_scheduling():
    """SVT-AV1 switches threads to SCHED_FIFO if the process has the privilege, as root does."""

    def list_real_time_threads():
        thread_ids = map(int, os.listdir("/proc/self/task"))
        return {thread_id for thread_id in thread_ids if os.sched_getscheduler(thread_id) == os.SCHED_FIFO}

    def generate_frames():
        yield np.zeros((64, 64, 3), np.uint8)
        assert list_real_time_threads() <= initial_thread_ids

    initial_thread_ids = list_real_time_threads()
    with encode_rgb_frames(generate_frames(), Field("uint8", (64, 64, 3), image=True), "av1", 10, 1) as segment:
        assert len(segment.packets) == 1
