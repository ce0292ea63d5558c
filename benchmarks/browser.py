"""Response times of `view` and `play` in headless Chromium, with the server on loopback."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

import rlds_builders as rb
from benchmarks.harness import create_temporary_directory, print_header, print_row
from benchmarks.lerobot import write_demos
from tests.support.browser import launch_chromium, serve_app_in_subprocess

# Each measurement ends at the first paint after the change.
_HELPERS_SCRIPT = """() => {
    window.waitForPaint = () => new Promise((resolve) => requestAnimationFrame(() => resolve(performance.now())));
    window.waitForChange = (node) =>
        new Promise((resolve) => new MutationObserver(resolve).observe(node, {childList: true}));
}"""
_SEEK_SCRIPT = """async (step) => {
    const slider = document.querySelector(".controls input"), start = performance.now();
    const counterChange = waitForChange(document.querySelector(".controls output"));
    slider.value = step;
    slider.dispatchEvent(new Event("input"));
    await counterChange;
    return await waitForPaint() - start;
}"""
_PLAY_SCRIPT = """(lastStep) => new Promise((resolve) => {
    const counter = document.querySelector(".controls output"), start = performance.now();
    let frameCount = 0;
    new MutationObserver(() => {
        frameCount++;
        if (counter.textContent.startsWith(`step ${lastStep} of`)) {
            resolve([frameCount, (performance.now() - start) / 1000]);
        }
    }).observe(counter, {childList: true});
    document.querySelector(".controls .primary").click();
})"""
# Measures from a key event's timestamp to the paint of the first step that was requested after it.
_KEY_LATENCY_SCRIPT = """() => {
    const send = WebSocket.prototype.send;
    let keyPressTime = null;
    window.delays = [];
    addEventListener("keydown", (event) => (keyPressTime = event.timeStamp), true);
    WebSocket.prototype.send = function (message) {
        const start = keyPressTime;
        keyPressTime = null;
        const recordDelay = () =>
            document.images[0].decode().then(waitForPaint).then((end) => delays.push(end - start));
        if (start) this.addEventListener("message", recordDelay, {once: true});
        send.call(this, message);
    };
}"""


def _format_median_and_max(milliseconds: list[float]) -> list[str]:
    return [f"{value:.0f} ms" for value in (statistics.median(milliseconds), max(milliseconds))]


def time_episode_list(browser, directory: Path, episode_count: int) -> None:
    rng = np.random.default_rng(0)

    def make_episode(length: int) -> dict:
        values = rng.random((length, 8), "f4")
        steps = {"observation": values, "action": values[:, :2], "reward": values[:, 0]}
        return steps | {"language_instruction": [f"task {length}"] * length}

    path = rb.convert(
        rb.from_episodes([make_episode(length) for length in rng.integers(20, 80, episode_count)]), directory / "many"
    ).path
    page, start_time = browser.new_page(), time.perf_counter()
    with serve_app_in_subprocess("view", path) as url:
        url_time = time.perf_counter()
        page.goto(url)
        page.get_by_role("button", name="length").click()
        page.locator("[aria-sort]").wait_for()
        print_header("Episodes", "Command to URL", "URL to sorted list")
        print_row(f"{episode_count:,}", f"{url_time - start_time:.2f} s", f"{time.perf_counter() - url_time:.2f} s")
        page.close()


def time_cameras(browser, name: str, path: Path, step_count: int) -> None:
    page = browser.new_page(viewport={"width": 1600, "height": 1000})
    with serve_app_in_subprocess("view", path, "--fps", 30, "--no-check") as url:
        page.goto(url)
        page.get_by_text("step 0 of").wait_for()
        page.evaluate(_HELPERS_SCRIPT)
        frame_count, playback_seconds = page.evaluate(_PLAY_SCRIPT, step_count - 1)
        page.keyboard.press("n")  # Seek in the next episode, which has no cached frames.
        page.get_by_role("heading", name="Episode 1").wait_for()
        page.get_by_text("step 0 of").wait_for()
        seek_times = [
            page.evaluate(_SEEK_SCRIPT, int(step_index))
            for step_index in np.random.default_rng(0).permutation(step_count - 1)[:30] + 1
        ]
        print_row(
            name,
            *_format_median_and_max(seek_times),
            f"{frame_count / playback_seconds:.1f}",
            f"{frame_count} of {step_count - 1}",
        )
        page.close()


def time_key_presses(browser, directory: Path, env: str) -> None:
    page = browser.new_page()
    with serve_app_in_subprocess("play", env, directory / env.partition("-")[0].lower(), "--seed", 0) as url:
        page.goto(url)
        page.get_by_label("Your name").fill("benchmark")
        page.keyboard.press("Enter")
        page.get_by_text("Press a key").wait_for()
        page.evaluate(_HELPERS_SCRIPT)
        page.evaluate(_KEY_LATENCY_SCRIPT)
        for key in ("ArrowLeft", "ArrowRight", "ArrowRight", "ArrowLeft") * 5:
            page.keyboard.press(key)
            page.wait_for_timeout(110)
        print_row(env, *_format_median_and_max(page.evaluate("delays")))
        page.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("footage", type=Path, help="A directory of .mp4 files.")
    parser.add_argument("--episodes", type=int, default=10_000, help="The number of episodes in the list.")
    parser.add_argument("--steps", type=int, default=150, help="The number of steps per camera episode.")
    arguments = parser.parse_args()
    with create_temporary_directory() as directory:
        demos_directory = write_demos(arguments.footage, directory / "demos", 2, arguments.steps)
        camera_datasets = {
            "HDF5, raw pixels": demos_directory,
            "RLDS, JPEG": rb.convert(demos_directory, directory / "jpeg", images="jpeg").path,
            "RLDS, PNG": rb.convert(demos_directory, directory / "png").path,
            "LeRobot, AV1": rb.convert(demos_directory, directory / "av1", to="lerobot", images="video", fps=30).path,
        }
        with launch_chromium() as browser:
            time_episode_list(browser, directory, arguments.episodes)
            print_header("Two 480x640 cameras", "Seek: median", "Max", "Frames/s at 30 fps", "Shown")
            for name, path in camera_datasets.items():
                time_cameras(browser, name, path, arguments.steps)
            print_header("Key to frame", "Median", "Max")
            for environment_id in ("CartPole-v1", "Pendulum-v1"):
                time_key_presses(browser, directory, environment_id)


if __name__ == "__main__":
    main()
