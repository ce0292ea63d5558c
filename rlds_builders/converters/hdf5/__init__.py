"""The format `hdf5`: HDF5 and .npz with any keys, read by `converters.arrays`. The sink writes one file per episode."""

from pathlib import Path

from rlds_builders.converters.arrays import EPISODE_ENTRIES, OPEN_ARRAYS
from rlds_builders.formats.registry import DirectoryFormat, Format

INDEX_FILE = "rlds_builders.json"  # The file that lists an export's episode files and contains its export manifest.


def _contains_hdf5_or_npz(path: Path) -> bool:
    from rlds_builders.converters.arrays import file_discovery
    from rlds_builders.storage import hdf5, npz

    if path.is_dir():
        return file_discovery.contains_data_files(path, file_discovery.list_array_files)
    return (path.suffix.lower() == ".npz" and npz.is_zip(path)) or bool(hdf5.list_root_keys(path))


def _list_export_files(path: Path) -> set[str]:
    from rlds_builders.converters.hdf5.export_index import read_index

    return {INDEX_FILE, *index.files} if (index := read_index(path)) else set()


FORMATS = [
    Format(
        "hdf5",
        OPEN_ARRAYS,
        f"{__name__}.sink:EpisodeFilesSink",
        _contains_hdf5_or_npz,
        fallback=True,
        holds="HDF5 or .npz with any keys. It is written as one file per episode.",
        folder=DirectoryFormat(_list_export_files, (INDEX_FILE,)),
        export=f"{__name__}.export_reader:EpisodeFilesExportReader",
        derived_metadata=EPISODE_ENTRIES,
    )
]
