"""The formats of Minari 0.3 to 0.6: HDF5, Arrow and Parquet. Neither Minari nor Gymnasium is imported."""

from functools import partial
from pathlib import Path

from rlds_builders.converters.minari import directory_layout
from rlds_builders.formats.registry import DerivedMetadata, DirectoryFormat, Format

_DERIVED_SPACES = DerivedMetadata(
    lambda info: "observation_space" in info.metadata or "action_space" in info.metadata,
    f"{__name__}.derived_metadata:remove_stale_spaces",
)


def _is_minari_dataset(container: str, path: Path) -> bool:
    directories = directory_layout.find_data_directories(path)
    return bool(directories) and directory_layout.detect_container(directories[0]) == container


def _create_format(name: str, container: str, sink: str) -> Format:
    return Format(
        name,
        f"{__name__}.source:MinariSource",
        f"{__name__}.sink:{sink}",
        partial(_is_minari_dataset, container),
        export=f"{__name__}.export_reader:MinariExportReader",
        derived_metadata=_DERIVED_SPACES,
        folder=DirectoryFormat(
            directory_layout.list_dataset_files, (directory_layout.METADATA_FILE,), directory_layout.find_dataset_root
        ),
    )


FORMATS = [
    _create_format("minari", "hdf5", "MinariHdf5Sink"),
    _create_format("minari-arrow", "arrow", "MinariArrowSink"),
    _create_format("minari-parquet", "parquet", "MinariParquetSink"),
]
