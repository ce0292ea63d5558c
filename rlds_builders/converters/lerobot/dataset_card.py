"""The dataset card (README.md) that the Hugging Face Hub displays for an export."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rlds_builders.storage.text_encoding import encode_text_lossy

CARD_FILE = "README.md"
_HEADER_TEMPLATE = """\
---
task_categories:
- robotics
tags:
- LeRobot
configs:
- config_name: default
  data_files: data/*/*.parquet
---

A [LeRobot](https://github.com/huggingface/lerobot) dataset, {codebase_version}, written by rlds-builders.

| Episodes | Frames | Tasks | Frames a second |
|---|---|---|---|
"""
_COUNTS_ROW_TEMPLATE = "| {total_episodes:,} | {total_frames:,} | {total_tasks:,} | {fps} |"


def format_card(info: Mapping[str, Any], attribution: Mapping[str, Any]) -> str:
    """Return the card's Markdown for the contents of info.json, `info`, and the dataset's `attribution`."""
    sections = {name.capitalize(): text for name, text in attribution.items() if text}
    header = f"{_HEADER_TEMPLATE}{_COUNTS_ROW_TEMPLATE}\n".format_map(info)
    return header + "".join(_format_section(*section) for section in (sections | _describe_contents(info)).items())


def update_card(card: bytes, old_info: Mapping[str, Any], new_info: Mapping[str, Any]) -> bytes:
    """Return `card` with the text that was generated from `old_info` regenerated from `new_info`.

    Other bytes are kept.
    """
    newline = "\r\n" if b"\r\n" in card else "\n"
    with suppress(KeyError, TypeError, ValueError):  # An edited info.json may lack the required keys.
        for text_pair in zip(_list_generated_texts(old_info), _list_generated_texts(new_info), strict=True):
            old_bytes, new_bytes = (encode_text_lossy(text.replace("\n", newline)) for text in text_pair)
            card = card.replace(old_bytes, new_bytes, 1)
    return card


def _list_generated_texts(info: Mapping[str, Any]) -> list[str]:
    return [
        _COUNTS_ROW_TEMPLATE.format_map(info),
        *(_format_section(*section) for section in _describe_contents(info).items()),
    ]


def _describe_contents(info: Mapping[str, Any]) -> dict[str, str]:
    return {
        "Splits": "\n".join(f"{name}: episodes {span}" for name, span in info["splits"].items()),
        "Features": "\n".join(f"{key}: {entry['dtype']} {entry['shape']}" for key, entry in info["features"].items()),
    }


def _format_section(title: str, content: Any) -> str:
    return f"\n## {title}\n\n{_format_code_block(content)}\n"


def _format_code_block(value: Any) -> str:
    """Return `value` in a fenced code block, so that text from the dataset is not rendered as Markdown."""
    text = value if isinstance(value, str) else json.dumps(value, indent=2, default=str)
    fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
