"""The rlds-hdf5 format: RLDS fields as flat arrays in one HDF5 file. It extends the Kabuki layout."""

from pathlib import Path

from rlds_builders.formats.registry import Format


def _is_rlds_hdf5_file(path: Path) -> bool:
    from rlds_builders.converters.rlds_hdf5.array_encoding import OFFSETS
    from rlds_builders.storage.hdf5 import list_root_keys

    keys = list_root_keys(path)
    return OFFSETS in keys or keys >= {"is_first", "is_last"}


_SOURCE, _SINK = f"{__name__}.source:RldsHdf5Source", f"{__name__}.sink:RldsHdf5Sink"
FORMATS = [
    Format("rlds-hdf5", _SOURCE, _SINK, _is_rlds_hdf5_file, export=f"{__name__}.export_reader:RldsHdf5ExportReader")
]
