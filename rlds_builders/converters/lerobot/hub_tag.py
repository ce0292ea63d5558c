"""The Git tag by which LeRobot finds a dataset on the Hugging Face Hub."""

import re
from contextlib import suppress
from pathlib import Path

from rlds_builders.errors import DataError
from rlds_builders.storage.typed_json import read_json


def read_hub_tag(directory: Path) -> str | None:
    """Return the `codebase_version` of the LeRobot dataset in `directory` as a tag, or None if there is none."""
    from rlds_builders.converters.lerobot import INFO_FILE

    if (directory / INFO_FILE).is_file():
        with suppress(DataError, KeyError, TypeError):
            if match := re.fullmatch(r"v?(\d+\.\d+)", read_json(directory / INFO_FILE)["codebase_version"]):
                return f"v{match[1]}"
    return None
