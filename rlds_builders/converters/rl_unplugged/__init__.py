"""RL Unplugged's TFRecord shards: Atari, Control Suite, Locomotion, Real-World RL and DeepMind Lab."""

from pathlib import Path

from rlds_builders.formats.registry import Format


def _is_rl_unplugged_path(path: Path) -> bool:
    from rlds_builders.converters.rl_unplugged.seekable_shard import SeekableShardFile
    from rlds_builders.converters.rl_unplugged.shard_files import find_first_shard_directory

    return (
        find_first_shard_directory(path) is not None if path.is_dir() else SeekableShardFile(path).has_record_header()
    )


# The format has `fallback=True`, so it is tried last, because `_is_rl_unplugged_path` searches subdirectories and other
# formats also have TFRecord files.
FORMATS = [Format("rl-unplugged", f"{__name__}.source:RlUnpluggedSource", None, _is_rl_unplugged_path, fallback=True)]
