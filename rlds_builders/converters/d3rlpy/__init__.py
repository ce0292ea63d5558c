"""The d3rlpy format: the HDF5 file that d3rlpy 2's `ReplayBuffer.dump` writes."""

from pathlib import Path

from rlds_builders.formats.registry import Format


def _is_d3rlpy_dump(path: Path) -> bool:
    from rlds_builders.storage.hdf5 import list_root_keys

    return list_root_keys(path) >= {"columns", "num_episodes", "version"}


_SOURCE, _SINK = f"{__name__}.source:D3rlpySource", f"{__name__}.sink:D3rlpySink"
FORMATS = [Format("d3rlpy", _SOURCE, _SINK, _is_d3rlpy_dump, export=f"{__name__}.export_reader:D3rlpyExportReader")]
