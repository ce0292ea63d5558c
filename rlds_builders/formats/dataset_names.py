"""Validation of TFDS dataset names and versions."""

import re


def is_version(name: str) -> bool:
    return bool(re.fullmatch(r"[0-9]+\.[0-9]+\.[0-9]+", name))


def is_tfds_name(name: str) -> bool:
    return bool(re.fullmatch(r"[a-z][a-z0-9_]*", name))


def as_tfds_name(text: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")
    return name if is_tfds_name(name) else f"data_{name}".strip("_")
