"""RL Unplugged shards, written by TensorFlow, with predictable values.

With v = 1000 e + t, step t of episode e has the observation v, the action v + 100 and the reward v + 200.
"""

import imagecodecs
import numpy as np


def write_shard(path, records, compression="GZIP"):
    import tensorflow as tf

    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            example = tf.train.Example()
            for key, values in record.items():
                feature, flat_values = example.features.feature[key], np.ravel(values)
                if flat_values.dtype.kind == "S":
                    feature.bytes_list.value[:] = values
                else:
                    (feature.float_list if flat_values.dtype.kind == "f" else feature.int64_list).value[:] = (
                        flat_values.tolist()
                    )
            writer.write(example.SerializeToString())
    return path


def make_counter_values(episode, row_count):
    return 1000.0 * episode + np.arange(row_count)


def make_frame(value, shape=(84, 84)):
    return np.random.default_rng(int(value)).integers(256, size=shape, dtype=np.uint8)


def encode_png(pixels):
    return bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))


def _make_discounts(action_count, final_discount):
    return np.r_[np.ones(action_count - 1), final_discount]


def _make_step_types(action_count):
    return np.r_[0, np.ones(action_count - 1), 2]


def make_control_record(episode, action_count=3, discount=1):
    counter_values = make_counter_values(episode, action_count + 1)
    return {
        "observation/position": np.c_[counter_values, -counter_values],
        "observation/touch": counter_values,
        "action": np.r_[counter_values[:-1] + 100, 0],
        "reward": np.r_[np.nan, counter_values[:-1] + 200],
        "discount": np.r_[np.nan, _make_discounts(action_count, discount)],
        "step_type": _make_step_types(action_count),
        "episode_id": episode,
        "timestamp": 1_582_866_796_919,
    }


def make_locomotion_record(episode, action_count=3, discount=1):
    pixel_bytes = b"".join(
        make_frame(counter_value, (64, 64, 3)).tobytes()
        for counter_value in make_counter_values(episode, action_count + 1)
    )
    extra_features = {
        "observation/walker/egocentric_camera": [pixel_bytes],
        "observation/walker/sensors_force": np.zeros(0),
    }
    return make_control_record(episode, action_count, discount) | extra_features


def make_rwrl_record(episode, action_count=3, discount=1):
    counter_values = make_counter_values(episode, action_count + 1)
    return {
        "observation:position": np.c_[counter_values, -counter_values],
        "action": np.r_[-1, counter_values[:-1] + 100],
        "reward": np.r_[7, counter_values[:-1] + 200],
        "discount": np.r_[0, _make_discounts(action_count, discount)],
        "step_type": _make_step_types(action_count),
    }


def make_atari_record(episode, action_count=3, discount=1):
    counter_values = make_counter_values(episode, action_count)
    return {
        "observations": [encode_png(make_frame(value)) for value in counter_values],
        "actions": counter_values.astype(int) + 100,
        "unclipped_rewards": counter_values + 200,
        "clipped_rewards": np.ones(action_count),
        "discounts": _make_discounts(action_count, discount),
        "episode_idx": episode,
        "checkpoint_idx": 0,
        "episode_return": (counter_values + 200).sum(),
        "clipped_episode_return": float(action_count),
    }


def make_dmlab_record(episode, action_count=3, discount=1):
    counter_values = make_counter_values(episode, action_count + 1)
    return {
        "observations_pixels": [encode_png(make_frame(value, (72, 96, 3))[..., ::-1]) for value in counter_values],
        "observations_action": np.eye(15)[np.arange(action_count + 1) % 15],
        "observations_reward": np.r_[0, counter_values[:-1] + 200],
        "actions": np.r_[counter_values[:-1] + 100, 0].astype(int),
        "rewards": np.r_[counter_values[:-1] + 200, 0],
        "discounted_rewards": counter_values,
        "discounts": np.r_[_make_discounts(action_count, discount), 0],
        "episode_id": episode,
        "start_idx": 0,
        "episode_return": (counter_values[:-1] + 200).sum(),
    }


def make_atari_transition(counter, discount=1):
    return {
        "o_t": [encode_png(make_frame(counter + frame_offset)) for frame_offset in range(4)],
        "o_tp1": [encode_png(make_frame(counter + frame_offset + 1)) for frame_offset in range(4)],
        "a_t": counter + 100,
        "a_tp1": counter + 101,
        "r_t": counter + 200.0,
        "d_t": float(discount),
        "episode_id": 5,
        "episode_return": 9.0,
    }


def make_sequence_record(start, step_types, discounts):
    counter_values = start + make_counter_values(0, len(step_types))
    return {
        "observation/position": np.c_[counter_values, -counter_values],
        "action": counter_values + 100,
        "reward": counter_values + 200,
        "discount": np.array(discounts, float),
        "step_type": np.array(step_types, float),
    }
