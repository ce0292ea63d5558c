"""An annotated LeRobot dataset, and reading any LeRobot dataset with only PyArrow and JSON."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.lerobot import write_parquet

ROW_COUNT, FPS = 4, 10
DESCRIPTION, VALIDITY = "annotation.human.action.task_description", "annotation.human.validity"
INSTRUCTIONS = ("pick the apple", "unlock with code 4711", "wipe the table")
_TEXT_FIELDS = [pa.field("role", pa.string(), nullable=False), ("content", pa.string()), ("style", pa.string())]
_JSON_TYPE = pa.json_() if hasattr(pa, "json_") else pa.string()
_CALL_FIELDS = [("camera", pa.string()), ("tool_calls", pa.list_(_JSON_TYPE))]
PERSISTENT_TYPE = pa.list_(pa.struct([*_TEXT_FIELDS, pa.field("timestamp", pa.float32(), False), *_CALL_FIELDS]))
EVENT_TYPE = pa.list_(pa.struct([*_TEXT_FIELDS, *_CALL_FIELDS]))


def read_json(path):
    return json.loads(path.read_text())


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_tasks(directory):
    if (directory / "meta/tasks.jsonl").exists():
        return {row["task_index"]: row["task"] for row in read_json_lines(directory / "meta/tasks.jsonl")}
    table = pq.read_table(directory / "meta/tasks.parquet")
    texts = table["task" if "task" in table.column_names else "__index_level_0__"].to_pylist()
    assert table["task_index"].to_pylist() == list(range(len(texts))), "LeRobot 3 finds a task by its row"
    return dict(enumerate(texts))


def read_data_table(directory):
    return pa.concat_tables(pq.read_table(path) for path in sorted(directory.glob("data/*/*.parquet")))


def read_resolved_columns(directory):
    """Return each column as a list, with the indices into the task table replaced by their text."""
    tasks, columns = read_tasks(directory), read_data_table(directory).to_pydict()
    keys = [key for key in columns if key == "task_index" or key.startswith("annotation.")]
    return columns | {key: [tasks[index] for index in columns[key]] for key in keys}


def read_episode_list(directory):
    """Return each episode's entry, without its statistics and its location in the files."""
    if (directory / "meta/episodes.jsonl").exists():
        return read_json_lines(directory / "meta/episodes.jsonl")
    rows = [row for path in sorted(directory.glob("meta/episodes/*/*")) for row in pq.read_table(path).to_pylist()]
    prefixes = ("stats/", "data/", "meta/", "videos/", "dataset_")
    return [{key: value for key, value in row.items() if not key.startswith(prefixes)} for row in rows]


def _build_language_array(rows, arrow_type):
    members = [
        member.with_type(pa.list_(pa.string())) if member.name == "tool_calls" else member
        for member in arrow_type.value_type
    ]
    return pa.array(rows, pa.list_(pa.struct(members))).cast(arrow_type)


def _build_episode_table(episode_index, task_index, validity_index):
    frame_indices = np.arange(ROW_COUNT)
    vectors = [[float(episode_index), float(frame_index)] for frame_index in frame_indices]
    subtask = {"role": "assistant", "content": "grasp", "style": "subtask", "timestamp": 0.2}
    event = {"role": "user", "content": "slower", "style": "interjection", "tool_calls": ['{"name": "say"}']}
    columns = {
        "observation.state": pa.array(vectors, pa.list_(pa.float32())),
        "action": pa.array(vectors, pa.list_(pa.float32(), 2)),
        DESCRIPTION: [task_index] * ROW_COUNT,
        VALIDITY: pa.array([validity_index] * ROW_COUNT, pa.int32()),
        "language_persistent": _build_language_array([[subtask]] * ROW_COUNT, PERSISTENT_TYPE),
        "language_events": _build_language_array([[], [event], [], []], EVENT_TYPE),
        "subtask_index": [episode_index] * ROW_COUNT,
        "gripper": pa.array([[0.5]] * ROW_COUNT, pa.list_(pa.float64())),
        "operator": pa.array(["Ann"] * ROW_COUNT, pa.large_string()),
        "contacts": pa.array([list(range(frame_index)) for frame_index in frame_indices], pa.list_(pa.int16())),
        "audio": [{"bytes": b"\xff'\0", "rate": 8}] * ROW_COUNT,
        "timestamp": np.float32(frame_indices / FPS),
        "frame_index": frame_indices,
        "episode_index": [episode_index] * ROW_COUNT,
        "index": frame_indices + episode_index * ROW_COUNT,
        "task_index": [task_index] * ROW_COUNT,
        "next.done": np.zeros(ROW_COUNT, bool),
    }
    return pa.table(columns)


def write_annotated_dataset(directory, version="v2.1", instructions=INSTRUCTIONS):
    """Write one episode per instruction. The task table is not in order of first use, and has an unused task."""
    (directory / "meta").mkdir(parents=True)
    tasks = [instructions[-1], "valid", "unused", *instructions[:-1]]
    tables = [_build_episode_table(index, tasks.index(text), 1) for index, text in enumerate(instructions)]
    dtypes = {"language_persistent": "language", "language_events": "language", "operator": "string"}
    dtypes |= {"timestamp": "float32", "gripper": "float64", "next.done": "bool", VALIDITY: "int32"}
    features = {key: {"dtype": dtypes.get(key, "int64"), "shape": [1]} for key in tables[0].column_names}
    features |= {"contacts": {"dtype": "int16", "shape": [-1]}, "audio": {"dtype": "audio", "shape": [1]}}
    vector_feature = {"dtype": "float32", "shape": [2], "names": {"motors": ["pan", "lift"]}, "unit": "rad"}
    features |= {"observation.state": vector_feature, "action": vector_feature}
    episode_count = len(instructions)
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 1000, "video_path": None, "features": features}
    info |= {"total_episodes": episode_count, "total_frames": episode_count * ROW_COUNT, "total_tasks": len(tasks)}
    info |= {
        "splits": {"train": f"0:{episode_count}"},
        "tools": [{"type": "function"}],
        "discarded_episode_indices": [2],
    }
    episodes = [
        {
            "episode_index": index,
            "tasks": [text, "valid"],
            "length": ROW_COUNT,
            "sub_tasks": [{"start": 0, "end": 2, "text": "reach"}, {"start": 2, "end": 4, "text": f"then {text}"}],
            "note": '["not a list"]' if index else None,
        }
        for index, text in enumerate(instructions)
    ]
    task_rows = [{"task_index": index, "task": text, "language": "en"} for index, text in enumerate(tasks)]
    if version.startswith("v2."):
        info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        info |= {"total_videos": 0, "total_chunks": 1}
        for index, table in enumerate(tables):
            write_parquet(directory / info["data_path"].format(episode_chunk=0, episode_index=index), table)
        write_json_lines(directory / "meta/episodes.jsonl", episodes)
        write_json_lines(directory / "meta/tasks.jsonl", task_rows)
    else:
        info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        info |= {"data_files_size_in_mb": 50, "video_files_size_in_mb": 500}
        write_parquet(directory / "data/chunk-000/file-000.parquet", pa.concat_tables(tables))
        rows = [row | {"data/chunk_index": 0, "data/file_index": 0} for row in episodes]
        write_parquet(directory / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(rows))
        write_parquet(directory / "meta/tasks.parquet", pa.Table.from_pylist(task_rows))
    subtasks = {"subtask_index": range(episode_count), "subtask": [f"start to {text}" for text in instructions]}
    write_parquet(directory / "meta/subtasks.parquet", pa.table(subtasks))
    json_by_name = {
        "info": info,
        "modality": {"state": {"arm": {"start": 0, "end": 2}}, "annotation": {"human.validity": {}}},
        "stats": {"action": {"min": [0, 0], "max": [episode_count - 1, 3], "mean": [0.25, 0.75]}},
        "relative_stats": {"arm": {"max": [1.0]}},
        "review": {"1": instructions[1]},
    }
    for name, tree in json_by_name.items():
        (directory / f"meta/{name}.json").write_text(json.dumps(tree))
    return directory


def list_datasets(directory):
    """Return `directory`, the root dataset of an export, followed by the dataset directory of each other split."""
    return [directory, *sorted(directory.glob("splits/*"))]
