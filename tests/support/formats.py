"""Helpers for tests that run on every writable format."""

import rlds_builders as rb
from rlds_builders.formats import registry

WRITABLE_FORMATS = [format.name for format in registry.iter_formats() if format.sink]


def get_dataset_name(format):
    return "data-v0" if format.startswith("minari") else "data"


def get_required_options(format):
    """Return the options that are required to write `format`."""
    return {"fps": 10} if format == "lerobot" else {}


def get_format_flags(format):
    return ["--to", format, *(f"--option={name}={value}" for name, value in get_required_options(format).items())]


def write_dataset(source, directory, format, **options):
    return rb.convert(
        source, directory / get_dataset_name(format), format, **get_required_options(format) | options
    ).path
