"""Loading of images and of values with variable shapes."""

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes import columns, image_resize, images
from rlds_builders.episodes.headers import ABSENT
from rlds_builders.episodes.rollout import Rollout
from rlds_builders.episodes.schema import TEXT, Field, Schema
from tests.loading import oracle
from tests.loading.oracle import assert_same_samples, iter_samples
from tests.support.datasets import FLAT_FIELDS, make_random_source, make_source_from_rollouts

JPEG_FIELD = Field("uint8", (48, 64, 3), image=True, codec="jpeg")


@pytest.mark.parametrize(
    "field",
    [
        JPEG_FIELD,
        Field("uint8", (2, 6, 8, 3), image=True, codec="png"),
        Field("uint16", (6, 8), image=True, codec="png"),
        Field("uint8", (6, 8, 3), image=True),
    ],
)
def test_loader_decodes_images_to_oracle_pixels(field):
    dataset = rb.Dataset(make_random_source(FLAT_FIELDS | {"observation": field}))
    window_loader = dataset.windows(3, 5, shuffle=False, returns_to_go=True)
    assert_same_samples(iter_samples(window_loader), oracle.iter_windows(dataset, 3), 1e-6)
    transition_loader = dataset.transitions(5, shuffle=False, frame_stack=2)
    assert_same_samples(iter_samples(transition_loader), oracle.iter_transitions(dataset, frame_stack=2), 1e-6)


def test_loader_decodes_each_requested_frame_once(monkeypatch):
    dataset = rb.Dataset(
        make_random_source(FLAT_FIELDS | {"observation": JPEG_FIELD, "infos/other": JPEG_FIELD}, action_counts=[4] * 8)
    )
    decode_calls, decode_image = [], images.decode_image
    monkeypatch.setattr(images, "decode_image", lambda *arguments: decode_calls.append(1) or decode_image(*arguments))
    loader = dataset.windows(4, fields="observation", frame_stack=2)
    loader.stream.preload_episodes()
    assert not decode_calls
    list(loader)
    assert len(decode_calls) == 32 + 1  # The extra call decodes the all-zero image for window fill.


@pytest.mark.parametrize("field", [JPEG_FIELD, JPEG_FIELD.replace(codec="png"), JPEG_FIELD.replace(codec=None)])
def test_image_size_applies_to_next_observation(field):
    dataset = rb.Dataset(
        make_random_source({"observation/near": field, "observation/far": field}, action_counts=[3] * 8)
    )
    frames = dataset[0].steps["observation"]["near"]
    if field.codec:
        expected = [image_resize.decode_resized_image(image_bytes, field, (10, 12)) for image_bytes in frames.encoded]
    else:
        expected = [image_resize.resize_image(frame, (10, 12)) for frame in frames]
    batch = next(iter(dataset.transitions(3, shuffle=False, image_size={"observation/near": (10, 12)})))
    np.testing.assert_array_equal(batch["observation"]["near"], expected[:3])
    np.testing.assert_array_equal(batch["next_observation"]["near"], expected[1:])
    assert batch["observation"]["far"].shape == (3, 48, 64, 3)
    assert dataset.steps(image_size=(5, 7)).fields["observation/far"] == Field("uint8", (5, 7, 3))


def make_single_episode_dataset(field, values):
    column = columns.to_object_array(values)
    column = images.encode_column(column, field) if field.codec else column
    return rb.Dataset(
        make_source_from_rollouts([Rollout("only", len(values), ABSENT, {"x": column})], Schema({"x": field}))
    )


@pytest.mark.parametrize(
    "field, shapes",
    [
        (Field("float32", (None, 2)), [(1, 2), (3, 2), (0, 2)]),
        (Field("uint8", (None, None, 3), image=True, codec="png"), [(2, 5, 3), (4, 1, 3), (1, 1, 3)]),
        (Field("uint8", (None, None, 3), image=True), [(2, 5, 3), (4, 1, 3), (1, 1, 3)]),
        (Field("uint8", (None, 4, 4, 3), image=True, codec="png"), [(2, 4, 4, 3), (0, 4, 4, 3), (1, 4, 4, 3)]),
        (Field("uint8", (None, 4, 4, 3), image=True), [(2, 4, 4, 3), (0, 4, 4, 3), (1, 4, 4, 3)]),
    ],
)
def test_loader_pads_variable_shapes_and_reports_them(field, shapes):
    values = [np.full(shape, 7 + index, field.dtype) for index, shape in enumerate(shapes)]
    dataset = make_single_episode_dataset(field, values)
    (batch,) = dataset.windows(3, pad=None)
    assert batch["shapes"]["x"].tolist() == [list(map(list, shapes))]
    assert batch["x"].shape == (1, 3, *np.max(shapes, axis=0))
    for padded_value, value in zip(batch["x"][0], values, strict=True):
        assert (padded_value[tuple(map(slice, value.shape))] == value).all()
        assert padded_value.sum() == value.sum()
    if field.image:
        (batch,) = dataset.steps(image_size=(2, 2), shuffle=False)
        assert batch["x"].shape[-3:] == (2, 2, 3)
        assert (batch["x"][0] == 7).all()


def test_loader_pads_text_lists_with_empty_strings():
    dataset = make_single_episode_dataset(
        Field(TEXT, (None,)), [columns.to_object_array(["a", "b"]), columns.to_object_array(["c"])]
    )
    assert next(iter(dataset.steps(shuffle=False)))["x"].tolist() == [["a", "b"], ["c", ""]]


def test_loader_names_field_of_corrupt_image():
    source = make_random_source(FLAT_FIELDS | {"observation": JPEG_FIELD})
    source.batch.steps["observation"][0] = b"\xff\xd8 truncated"
    with pytest.raises(rb.DataError, match="memory: field observation: expected a PNG or JPEG"):
        list(rb.Dataset(source).steps(image_size=(8, 8)))
