"""The envlogger format: Envlogger's logs, read and written without the envlogger package."""

from pathlib import Path

from rlds_builders.converters.envlogger.log_files import METADATA_FILE, SHARD_FILES, contains_log
from rlds_builders.formats.registry import DerivedMetadata, DirectoryFormat, Format


def _is_envlogger_path(path: Path) -> bool:
    return contains_log(path) if path.is_dir() else path.suffix == ".riegeli"


def _list_dataset_files(path: Path) -> set[str]:
    """Return the files of the log at `path`, or an empty set for a tree of logs, which is several datasets."""
    from rlds_builders.formats.export_manifest import MANIFEST_KEY

    if not (path / METADATA_FILE).exists():
        return set()
    return {METADATA_FILE, MANIFEST_KEY, *(f"{shard.name}/{name}" for shard in path.iterdir() for name in SHARD_FILES)}


# The format has `fallback=True`, so it is tried last, because `_is_envlogger_path` walks the directory tree.
_SOURCE, _SINK = f"{__name__}.source:EnvloggerSource", f"{__name__}.sink:EnvloggerSink"
FORMATS = [
    Format(
        "envlogger",
        _SOURCE,
        _SINK,
        _is_envlogger_path,
        fallback=True,
        folder=DirectoryFormat(_list_dataset_files, (METADATA_FILE,)),
        export=f"{__name__}.export_reader:EnvloggerExportReader",
        derived_metadata=DerivedMetadata(
            lambda info: "environment_specs" in info.metadata, f"{__name__}.derived_metadata:regenerate_specs"
        ),
    )
]
