"""The minimal work of converting video to JPEG: decode, encode and write each frame, with one process per file."""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import av
import imagecodecs
from av.video.reformatter import VideoReformatter


def convert_video(video: Path, target: Path) -> None:
    converter = VideoReformatter()
    with av.open(str(video)) as container, target.open("wb") as file:
        for frame in container.decode(video=0):
            file.write(imagecodecs.jpeg8_encode(converter.reformat(frame, format="rgb24").to_ndarray(), level=95))


if __name__ == "__main__":
    videos, output_directory = sorted(Path(sys.argv[1]).rglob("*.mp4")), Path(sys.argv[2])
    output_directory.mkdir()
    with ProcessPoolExecutor() as pool:
        list(pool.map(convert_video, videos, [output_directory / str(index) for index in range(len(videos))]))
