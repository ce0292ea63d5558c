"""The demo checks, on injected faults in synthetic video, and in real video if the samples are available."""

import json
import shlex

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.episodes import images
from rlds_builders.episodes.headers import ABSENT, FILLER, RECORDED
from rlds_builders.episodes.rollout import Rollout
from rlds_builders.episodes.schema import Field, Schema
from tests.support.cli_runner import run_cli
from tests.support.datasets import ALL_ENDINGS, make_random_source, make_source_from_rollouts

STEP_COUNT = 40
TOP, WRIST, STATE = "observation/top", "observation/wrist", "observation/qpos"


def make_demo(rng, step_count=STEP_COUNT, generate_frames=None):
    """Return the step fields of an arm whose joints oscillate and whose gripper closes once."""
    step_indices = np.arange(step_count)[:, None]
    joint_angles = np.sin(step_indices * rng.uniform(0.1, 0.2, 6) + rng.uniform(0, 6, 6)) + rng.normal(
        0, 0.001, (step_count, 6)
    )
    action = np.concatenate([joint_angles, step_indices > step_count // 2], axis=1).astype(np.float32)
    step_fields = {"action": action, STATE: action + np.float32(0.01), "sim_time": np.arange(step_count) / 30}
    step_fields["language_instruction"] = np.full(step_count, "fold the towel", object)
    return step_fields | (
        {} if generate_frames is None else dict(zip((TOP, WRIST), generate_frames(step_count), strict=True))
    )


def make_demo_source(demos, final_observation_kind=ABSENT):
    camera_fields = {
        path: Field("uint8", values.shape[1:], image=True) for path, values in demos[0].items() if values.ndim == 4
    }
    rollouts = []
    for index, steps in enumerate(demos):
        steps = steps | {"action": steps["action"][: None if final_observation_kind == ABSENT else -1]}
        if final_observation_kind == FILLER:
            steps |= {path: np.concatenate([steps[path][:-1], 0 * steps[path][:1]]) for path in (STATE, *camera_fields)}
        rollouts.append(Rollout(str(index), len(steps[STATE]), final_observation_kind, steps, terminated=True))
    return make_source_from_rollouts(rollouts, Schema(camera_fields))


def make_frame_generator(footage):
    """Return a function that returns the next frames of `footage` for the cameras `TOP` and `WRIST`.

    The `WRIST` frames are offset by 150 frames and mirrored horizontally.
    """
    frame_offset = 0

    def generate_frames(step_count):
        nonlocal frame_offset
        rows = np.arange(frame_offset, frame_offset := frame_offset + step_count)
        return footage.take(rows, 0, mode="wrap"), footage.take(rows + 150, 0, mode="wrap")[:, :, ::-1].copy()

    return generate_frames


def make_synthetic_footage():
    y, x, channel = np.ogrid[:64, :64, :3]
    return np.array([128 + 90 * np.sin(x / 7 + t / 9 + channel) * np.cos(y / 5 + t / 13) for t in range(997)], np.uint8)


@pytest.fixture(scope="module", params=["synthetic", "real"])
def footage(request):
    if request.param == "synthetic":
        return make_synthetic_footage()
    frames = []
    for video_path in sorted((request.getfixturevalue("samples") / "footage").glob("*.mp4"))[:3]:
        with av.open(str(video_path)) as container:
            frames += [frame.to_ndarray(format="rgb24", width=128, height=96) for frame in container.decode(video=0)]
    return np.array(frames)


def make_faulty_demos(footage):
    """Return demos with injected faults, and the expected (episode numbers, steps) by warning text."""
    rng, generate_frames = np.random.default_rng(0), make_frame_generator(footage)
    demos = [make_demo(rng, {11: 130, 12: 8}.get(index, STEP_COUNT), generate_frames) for index in range(17)]
    demos[1][TOP][20:] = demos[1][TOP][20]
    demos[2][TOP][:] = demos[2][TOP][0]
    demos[3][WRIST][:] = rng.integers(0, 12, demos[3][WRIST].shape)
    demos[4][WRIST][:] = demos[4][TOP]
    for path in ("action", STATE):
        demos[5][path][:] = demos[5][path][0]
        demos[6][path][:20] = demos[6][path][20]
    demos[7]["action"][13] *= 50
    demos[8]["sim_time"][30:] += 0.5
    demos[9] = demos[0]
    demos[10]["language_instruction"][:] = " "
    demos[13][WRIST][:] = np.repeat(demos[13][WRIST][::4], 4, axis=0)
    demos[14][TOP][:] = demos[15][TOP][:] = generate_frames(STEP_COUNT)[0]
    demos[16]["sim_time"][25:] -= 0.5
    return demos, {
        f"{TOP} is frozen": ((2, 1), (0, 20)),
        f"{WRIST} is black in 40 of 40": ((3,), (0,)),
        f"{WRIST} repeats camera {TOP}": ((4,), ()),
        "no motion in 40 actions": ((5,), ()),
        f"no motion in field {STATE}": ((5,), ()),
        "actions are idle": ((6,), ()),
        "spikes": ((7,), (13,)),
        "gap in time, as long as 16 steps": ((8,), (30,)),
        "duplicate of episode 0": ((9,), ()),
        "no instruction": ((10,), ()),
        "8 actions, far from the usual 40": ((12, 11), ()),
        "% of its frames": ((13,), ()),
        "repeats its frames of episode 14": ((15,), ()),
        "back in time": ((16,), (25,)),
    }


def store_demos(demos, image_storage, directory):
    if image_storage == "pixels":
        return make_demo_source(demos)
    options = {"jpeg": {"images": "jpeg"}, "av1": {}, "h264": {"codec": "h264"}}[image_storage]
    options |= {} if image_storage == "jpeg" else {"images": "video", "to": "lerobot", "fps": 30}
    return rb.convert(make_demo_source(demos), directory / image_storage, workers=1, **options).path


@pytest.mark.slow
@pytest.mark.parametrize("image_storage", ["pixels", "jpeg", "av1", "h264"])
def test_check_reports_exactly_the_injected_faults(footage, image_storage, tmp_path):
    demos, expected_findings = make_faulty_demos(footage)
    check_result = rb.check(store_demos(demos, image_storage, tmp_path), workers=1)
    actual_findings = {
        next((text for text in expected_findings if text in finding.message), finding.message): (
            finding.numbers,
            finding.steps,
        )
        for finding in check_result.findings
    }
    # Two H.264 keyframes of the same image differ almost as much as the frames of a slow scene.
    if image_storage == "h264":
        assert sorted(actual_findings.pop(f"{TOP} is frozen")[0]) == sorted(
            expected_findings.pop(f"{TOP} is frozen")[0]
        )
        expected_findings = {
            text: location
            for text, location in expected_findings.items()
            if text in actual_findings or text != "% of its frames"
        }
    assert actual_findings == expected_findings
    assert check_result and not {0, 14} & set(check_result.exclude)


@pytest.mark.parametrize("final_observation_kind", [RECORDED, FILLER, ABSENT])
def test_check_ignores_padding_steps(final_observation_kind):
    rng, generate_frames = np.random.default_rng(1), make_frame_generator(make_synthetic_footage())
    assert (
        rb.check(
            make_demo_source(
                [make_demo(rng, generate_frames=generate_frames) for _ in range(6)], final_observation_kind
            )
        ).findings
        == []
    )


def test_check_allows_static_image_while_robot_is_idle():
    rng, generate_frames = np.random.default_rng(1), make_frame_generator(make_synthetic_footage())
    demos = [make_demo(rng, generate_frames=generate_frames) for _ in range(4)]
    for path in ("action", STATE, TOP, WRIST):
        demos[2][path][22:] = demos[2][path][22]
    assert rb.check(make_demo_source(demos)).findings == []


def test_check_reports_dataset_wide_camera_failure_without_excluding_episodes():
    rng, generate_frames = np.random.default_rng(1), make_frame_generator(make_synthetic_footage())
    demos = [make_demo(rng, generate_frames=generate_frames) for _ in range(3)]
    for step_fields in demos:
        step_fields[TOP][:], step_fields[WRIST][:] = 0, step_fields[WRIST][0]
    check_result = rb.check(make_demo_source(demos))
    assert [(finding.message.split()[3], finding.episodes) for finding in check_result.findings] == [
        ("black", 3),
        ("frozen", 3),
    ]
    assert check_result.exclude == [] and "--exclude" not in str(check_result)


@settings(max_examples=25)
@given(
    episode_count=st.integers(1, 8),
    step=st.integers(0, STEP_COUNT - 1),
    unit=st.sampled_from([1e-3, 1, 180]),
    seed=st.integers(0, 99),
)
def test_check_detects_spike_at_any_step_and_scale(episode_count, step, unit, seed):
    rng = np.random.default_rng(seed)
    demos = [make_demo(rng) for _ in range(episode_count)]
    for step_fields in demos:
        step_fields["action"][:, :6] *= unit
        step_fields[STATE][:, :6] *= unit
    demos[seed % episode_count]["action"][step, 2] = 50 * unit
    (spike_finding,) = [
        finding for finding in rb.check(make_demo_source(demos)).findings if "spikes" in finding.message
    ]
    assert (spike_finding.numbers, spike_finding.steps, "action[2]" in spike_finding.message) == (
        (seed % episode_count,),
        (step,),
        True,
    )


def test_check_compares_lengths_within_same_instruction():
    rng = np.random.default_rng(2)
    demos = [make_demo(rng, step_count) for step_count in [40] * 12 + [130] * 5]
    assert [finding.episodes for finding in rb.check(make_demo_source(demos)).findings] == [5]
    for step_fields in demos[12:]:
        step_fields["language_instruction"][:] = "fold all the towels"
    assert rb.check(make_demo_source(demos)).findings == []


def test_check_prints_exclude_option_with_original_episode_numbers(tmp_path):
    rng = np.random.default_rng(3)
    demos = [make_demo(rng) for _ in range(10)]
    demos[5]["action"][3, 0], demos[8]["action"][4, 0], demos[6][STATE][7, 1], demos[9] = 30, 90, np.nan, demos[4]
    path = rb.convert(make_demo_source(demos), tmp_path / "demos").path
    *lines, exclude_line, _ = run_cli("check", path, "--split", "train[4:]").stdout.splitlines()
    assert lines[0].startswith("error: episode 6, step 7:")
    assert lines[1].startswith("warning: 2 episodes (8, 5), worst in episode 8, step 4:")
    assert lines[2] == "warning: episode 9: it is a duplicate of episode 4."
    assert shlex.split(exclude_line.partition(": ")[2]) == ["--exclude", "5,6,8,9"]
    report = json.loads(run_cli("check", path, "--split", "train[4:]", "--json").stdout)
    assert [finding["numbers"] for finding in report["findings"]] == [[6], [8, 5], [9]]


def test_check_decodes_each_frame_once_without_stacking(tmp_path, monkeypatch):
    rng, generate_frames = np.random.default_rng(1), make_frame_generator(make_synthetic_footage())
    path = store_demos([make_demo(rng, generate_frames=generate_frames) for _ in range(2)], "jpeg", tmp_path)
    decode_calls, decode_image = [], images.decode_image
    monkeypatch.setattr(images, "decode_image", lambda *args: decode_calls.append(1) or decode_image(*args))
    monkeypatch.delattr(images, "stack_images")
    assert rb.check(path, workers=1)
    assert len(decode_calls) == 2 * 2 * STEP_COUNT


def test_check_reports_nan_in_lazy_depth_camera():
    rng = np.random.default_rng(1)
    demos = [make_demo(rng) | {"observation/depth": rng.random((STEP_COUNT, 4, 4, 1), np.float32)} for _ in range(2)]
    demos[1]["observation/depth"][6, 2, 2] = np.nan
    rollouts = [
        Rollout(str(index), STEP_COUNT, ABSENT, step_fields, terminated=True) for index, step_fields in enumerate(demos)
    ]
    source = make_source_from_rollouts(rollouts, Schema({"observation/depth": Field("float32", (4, 4, 1), image=True)}))
    (error,) = rb.check(source).findings
    assert (error.message, error.episode, error.step) == ("field observation/depth contains NaN.", 1, 6)


@pytest.mark.slow
def test_check_has_no_demo_warnings_for_third_party_samples(samples):
    patterns = ["d4rl/*/*5", "demos/robo*", "envlogger/*", "lerobot/rebot*", "minari/*", "robomimic/*/*5"]
    paths = [path for pattern in patterns for path in samples.glob(pattern)]
    warnings_by_path = {
        path: [str(finding) for finding in rb.check(path, workers=1).findings if finding.rule == "demos"]
        for path in paths
    }
    assert len(paths) > 30 and not any(warnings_by_path.values()), warnings_by_path


def test_check_reports_black_camera_and_duplicate_episodes_in_bridge_sample(samples):
    black_warning, duplicate_warning = rb.check(samples / "rlds/octo-bridge/bridge_dataset").warnings[-2:]
    assert ("image_3 is black" in black_warning.message, black_warning.episodes) == (True, 50)
    assert ("duplicate" in duplicate_warning.message, duplicate_warning.numbers) == (True, tuple(range(25, 50)))


UNUSUAL_FIELDS = {
    "action/arm": Field("float16", (2, 2)),
    "action/grip": Field("bool"),
    "action/none": Field("float32", (0,)),
    "action/push": Field("float64"),
    "observation/state": Field("float64", (3,)),
    "observation/points": Field("float32", (None, 3)),
    "observation/grey": Field("uint8", (4, 4, 1), image=True),
    "observation/twin": Field("uint8", (4, 4, 1), image=True, codec="png"),
    "observation/resized": Field("uint8", (None, None, 3), image=True, codec="jpeg"),
    "observation/stack": Field("uint8", (2, 4, 4, 3), image=True, codec="png"),
    "observation/depth": Field("uint16", (4, 4, 1), image=True, codec="png"),
    "timestamp": Field("uint64"),
    "sim_time": Field("float64", (1,)),
    "instruction": Field("bytes", (1,)),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(
    paths=st.sets(st.sampled_from(sorted(UNUSUAL_FIELDS)), min_size=1),
    action_counts=st.lists(st.integers(0, 14), min_size=8, max_size=8),
    fill_value=st.sampled_from([0, np.nan, np.inf]),
)
def test_check_never_raises_for_any_fields_endings_and_values(paths, action_counts, fill_value):
    action_counts = [
        action_count or int(final_observation_kind == ABSENT)
        for action_count, (final_observation_kind, *_) in zip(action_counts, ALL_ENDINGS, strict=True)
    ]
    source = make_random_source({path: UNUSUAL_FIELDS[path] for path in sorted(paths)}, action_counts=action_counts)
    for path in paths:
        if UNUSUAL_FIELDS[path].is_dense and UNUSUAL_FIELDS[path].is_float:
            source.batch.steps[path][3:6] = fill_value
    check_result = rb.check(source)
    assert check_result.episodes == 8 and set(json.loads(json.dumps(check_result.to_json()))["exclude"]) <= set(
        range(8)
    )
