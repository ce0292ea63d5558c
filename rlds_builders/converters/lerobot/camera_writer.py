"""Writing the video files of an export's cameras."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rlds_builders.converters.lerobot.camera_planning import VideoPlan
from rlds_builders.converters.lerobot.layout import FILES_PER_CHUNK, LeRobotLayout
from rlds_builders.episodes import video_writing
from rlds_builders.episodes.schema import Array, Field
from rlds_builders.episodes.video_cutting import NotCopyableError, open_frame_range
from rlds_builders.episodes.video_writing import VideoFileWriter, VideoSegment
from rlds_builders.errors import DataError


class CameraVideoWriter(ExitStack):
    """Writes the video files of one camera for one write task."""

    def __init__(
        self, directory: Path, layout: LeRobotLayout, path: str, plan: VideoPlan, fps: float, threads: int
    ) -> None:
        super().__init__()
        self._directory, self._layout, self._key = directory, layout, layout.keys[path]
        self._plan, self._fps, self._threads = plan, fps, threads
        self._file: VideoFileWriter | None = None
        self._file_number = 0
        self.files: list[Path] = []

    def write_episode(self, episode_index: int, column: Array, field: Field, pixels: Iterator[Array]) -> dict[str, Any]:
        """Write the lazy frames in `column`, consuming `pixels` if they must be encoded.

        Return the video's chunk index, file index and time range, under the keys of LeRobot's episode list.
        """
        with self._open_segment(column, field, pixels) as segment:
            if not (self._file and self._layout.file_layout.shares_files and self._file.can_append(segment)):
                self.close()
                self._file_number = episode_index
                self.files.append(self._directory / self._layout.format_video_file_name(self._key, episode_index))
                self._file = self.enter_context(VideoFileWriter(self.files[-1], segment, self._fps))
            first_frame_index = self._file.append_segment(segment)
        chunk_index, file_index = divmod(self._file_number, FILES_PER_CHUNK)
        frame_rate = video_writing.to_rational_rate(self._fps)
        time_range = {
            "from_timestamp": float(first_frame_index / frame_rate),
            "to_timestamp": float((first_frame_index + len(column)) / frame_rate),
        }
        return {"chunk_index": chunk_index, "file_index": file_index} | time_range

    @contextmanager
    def _open_segment(self, column: Array, field: Field, pixels: Iterator[Array]) -> Iterator[VideoSegment]:
        """Yield a stream copy of the video in `column` if it matches `_plan`, and otherwise the encoded `pixels`."""
        plan = self._plan
        with ExitStack() as stack:
            try:
                frames = stack.enter_context(open_frame_range(column))
            except NotCopyableError:
                frames = None
            if frames and plan.can_copy(frames):
                yield stack.enter_context(frames.open_segment(self._fps))
                return
            # The stream's attributes are valid only while its file is open.
            actual_description = f"are {frames.codec} in {frames.pixel_format}" if frames else "cannot be copied"
        if plan.is_copied:
            raise DataError(
                f"{self._key}: an episode's frames {actual_description}; expected video that matches the planned copy "
                f"({plan.codec} in {plan.pixel_format}). The source changed during the conversion. Run it again."
            )
        with video_writing.encode_rgb_frames(
            pixels, field, plan.codec, self._fps, self._threads, plan.pixel_format, plan.encoder_options
        ) as segment:
            yield segment
