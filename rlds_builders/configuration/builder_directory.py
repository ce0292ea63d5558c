"""Generating a TFDS builder directory, in the layout of `tfds new`, that builds a source with its config."""

import os
from pathlib import Path

from rlds_builders.building.commit import commit_output
from rlds_builders.building.staging_directories import create_empty_staging_directory, open_staging_root
from rlds_builders.errors import UsageError
from rlds_builders.formats import registry
from rlds_builders.formats.registry import DEFAULT_FORMAT
from rlds_builders.formats.source import Source
from rlds_builders.storage.paths import is_local

_BUILDER_TEMPLATE = '''\
"""The {name} dataset."""

from pathlib import Path

import tensorflow_datasets as tfds

import rlds_builders as rb

BUILDER_DIRECTORY = Path(__file__).resolve().parent
DATA_NAME = {data_name!r}
LOCAL_DATA_PATH = BUILDER_DIRECTORY / {relative_path!r}


class Builder(rb.RldsBuilder):
    """Episodes in RLDS, with the fields that config.yaml defines."""

    VERSION = tfds.core.Version("1.0.0")
    RELEASE_NOTES = {{"1.0.0": "Initial release."}}
    MANUAL_DOWNLOAD_INSTRUCTIONS = f"Put {{DATA_NAME}} into the manual download directory."

    def _info(self):
        return self.dataset_info_from_configs(homepage=None)

    def _source(self, dl_manager):
        # For published data, pass dl_manager.download_and_extract(URL) to `rb.configured` instead.
        data = LOCAL_DATA_PATH if LOCAL_DATA_PATH.exists() else Path(dl_manager.manual_dir) / DATA_NAME
        return rb.configured(data, BUILDER_DIRECTORY / "config.yaml")
'''
_README_TEMPLATE = """\
{episode_count:,} episodes in the RLDS format, converted from {format}.

Build it with `tfds build` in this directory, which requires the `rlds-builders` package. If the source data is not
at its original path relative to this directory, add `--manual_dir` with the directory that contains it.
"""
_CITATIONS_TEXT = "// The BibTeX entries to cite for this dataset.\n"
_TAGS_TEXT = "ml.task.reinforcement-learning\n"


def write_builder_directory(source: Source, format: str, config_text: str, directory: Path) -> None:
    """Atomically write a builder for `source` into `directory`, whose name becomes the dataset's name."""
    dataset_name = (
        registry.get_format(DEFAULT_FORMAT).load_sink_class().resolve_destination(directory).absolute().parent.name
    )
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UsageError(
            f"The builder directory {directory} already exists and is not an empty directory. Choose another path."
        )
    relative_path = (
        os.path.relpath(source.path.resolve(), directory.resolve()) if is_local(source.path) else source.path.name
    )
    texts_by_file_name = {
        "__init__.py": f'"""The {dataset_name} dataset."""\n',
        f"{dataset_name}_dataset_builder.py": _BUILDER_TEMPLATE.format(
            name=dataset_name, data_name=source.path.name, relative_path=relative_path
        ),
        "config.yaml": config_text,
        "README.md": _README_TEMPLATE.format(episode_count=len(source), format=format),
        "CITATIONS.bib": _CITATIONS_TEXT,
        "TAGS.txt": _TAGS_TEXT,
        "checksums.tsv": "",
    }
    with open_staging_root(directory) as staging_root:
        staging_directory = create_empty_staging_directory(staging_root)
        for file_name, text in texts_by_file_name.items():
            (staging_directory / file_name).write_text(text, encoding="utf-8")
        commit_output(staging_directory, directory, staging_root, replaceable_names=())
