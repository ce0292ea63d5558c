"""Robot demo files in the layouts that robomimic, LIBERO and ALOHA write."""

import json
from pathlib import Path

import h5py
import numpy as np

ALOHA_DIRECTORY = Path(__file__).parents[1] / "data" / "aloha"


def write_tree(path, tree):
    """Write `tree` as an HDF5 file at `path`.

    Its keys are paths, `key@name` is an attribute, and None is an empty group.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for label, value in sorted(tree.items(), key=lambda item: "@" in item[0]):
            key, _, name = label.partition("@")
            if name:
                (file[key] if key in file else file.require_group(key or "/")).attrs[name] = value
            elif value is None:
                file.require_group(key)
            else:
                file[key] = value
    return path


def read_tree(path):
    """Return every key and attribute of the HDF5 file at `path`, in file order, with its dtype, shape and bytes."""

    def describe_value(value, dtype):
        array = np.asarray(value)
        value_bytes = [np.asarray(item).tobytes() for item in array.flat] if dtype.hasobject else array.tobytes()
        return dtype.str, h5py.check_string_dtype(dtype), array.shape, value_bytes

    entries = []

    def visit_member(key, member):
        entries.append((key, describe_value(member[()], member.dtype) if isinstance(member, h5py.Dataset) else None))
        entries.extend(
            (f"{key}@{attribute_name}", describe_value(attribute_value, member.attrs.get_id(attribute_name).dtype))
            for attribute_name, attribute_value in member.attrs.items()
        )

    with h5py.File(path) as file:
        visit_member("", file)
        file.visititems(visit_member)
    return entries


def prefix_keys(prefix, tree):
    return {prefix + ("" if key.startswith("@") else "/") + key: value for key, value in tree.items()}


def make_random_frames(frame_count, seed=0, size=(12, 16)):
    return np.random.default_rng(seed).integers(0, 256, (frame_count, *size, 3), np.uint8)


def make_robomimic_demo(demo_index, row_count=4, next_obs=True):
    """Return the tree of one demo, in which row t has the value 100 * `demo_index` + t + 0.1."""
    values = 100.0 * demo_index + np.arange(row_count + 1) + 0.1
    observations = {
        "robot0_eef_pos": np.stack([values] * 3, 1),
        "agentview_image": make_random_frames(row_count + 1, demo_index),
    }
    demo = {
        "actions": np.stack([values[:-1], -values[:-1]], 1),
        "rewards": (np.arange(row_count) >= row_count - 2).astype(float),
        "dones": (np.arange(row_count) >= row_count - 2).astype(np.int64),
        "states": np.stack([values[:-1]] * 5, 1),
        "@num_samples": row_count,
        "@model_file": f"<mujoco>{demo_index}{' ' * 300}</mujoco>",
    }
    demo |= {f"obs/{key}": column[:-1] for key, column in observations.items()}
    return demo | ({f"next_obs/{key}": column[1:] for key, column in observations.items()} if next_obs else {})


def make_robomimic_tree(demos, **masks):
    """Return the tree of a robomimic file. `demos` maps indices to demos, and each of `masks` is a list of indices."""
    tree = {"data@env_args": json.dumps({"env_name": "Lift", "type": 1, "env_kwargs": {}})}
    tree["data@total"] = sum(len(demo.get("actions", ())) for demo in demos.values())
    for demo_index, demo in demos.items():
        tree |= prefix_keys(f"data/demo_{demo_index}", demo)
    return tree | {
        f"mask/{name}": np.array([f"demo_{demo_index}" for demo_index in demo_indices], "S")
        for name, demo_indices in masks.items()
    }


def make_libero_tree(instruction, demo_count=2, row_count=5):
    def make_demo(demo_index):
        values = 100.0 * demo_index + np.arange(row_count)
        is_last = (np.arange(row_count) == row_count - 1).astype(np.uint8)
        widths = {"actions": 7, "states": 10 + len(instruction), "robot_states": 9}
        widths |= {
            f"obs/{key}": width for key, width in {"ee_states": 6, "gripper_states": 2, "joint_states": 7}.items()
        }
        tree = {key: np.repeat(values[:, None], width, 1) for key, width in widths.items()}
        tree |= {
            "obs/agentview_rgb": make_random_frames(row_count, demo_index),
            "obs/eye_in_hand_rgb": make_random_frames(row_count, demo_index + 50),
        }
        return tree | {
            "rewards": is_last,
            "dones": is_last,
            "@num_samples": row_count,
            "@init_state": tree["states"][0],
        }

    problem_info = json.dumps({"problem_name": "tabletop", "language_instruction": instruction})
    return make_robomimic_tree({demo_index: make_demo(demo_index) for demo_index in range(demo_count)}) | {
        "data@problem_info": problem_info
    }


def write_aloha(directory, lengths=(4, 3, 5), size=(12, 16)):
    for episode_index, row_count in enumerate(lengths):
        values = np.repeat(100.0 * episode_index + np.arange(row_count)[:, None], 14, 1) + 0.1
        tree = {"action": values + 50, "observations/qpos": values, "observations/qvel": -values, "@sim": False}
        for camera_index, camera_name in enumerate(("cam_high", "cam_left_wrist", "cam_low")):
            tree[f"observations/images/{camera_name}"] = make_random_frames(
                row_count, 10 * episode_index + camera_index, size
            )
        write_tree(directory / f"episode_{episode_index}.hdf5", tree)
    return directory
