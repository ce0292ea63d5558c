"""The d4rl format: D4RL's flat arrays in HDF5 or .npz files, and the related layouts of d3rlpy and OGBench."""

from itertools import chain
from pathlib import Path

from rlds_builders.formats import key_aliases
from rlds_builders.formats.registry import Format, probe_data_files

SUFFIXES = (".hdf5", ".h5", ".npz")
_REQUIRED_KEYS = {"observations", "actions", "terminals"}


def _is_d4rl_path(path: Path) -> bool:
    from rlds_builders.converters.flat_arrays import list_top_level_keys, read_manifest

    def check_file(file: Path) -> bool | None:
        if not (keys := {key.partition("/")[0] for key in list_top_level_keys(file)}):
            return None
        non_d4rl_keys = {*key_aliases.ENDING_KEYS, *chain(*key_aliases.BOUNDARY_KEYS.values())} - {
            "terminals",
            "timeouts",
        }
        non_d4rl_keys |= {key for key, role in key_aliases.ROLE_BY_KEY.items() if f"{role}s" not in keys}
        return keys >= _REQUIRED_KEYS and (not keys & non_d4rl_keys or read_manifest(file) is not None)

    return probe_data_files(path, SUFFIXES, check_file)


_SOURCE, _SINK = f"{__name__}.source_factory:open_d4rl", f"{__name__}.sink:D4rlSink"
FORMATS = [Format("d4rl", _SOURCE, _SINK, _is_d4rl_path, export=f"{__name__}.export_reader:D4rlExportReader")]
