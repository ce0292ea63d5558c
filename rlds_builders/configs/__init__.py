"""YAML files that declare datasets."""

from pathlib import Path

PRESETS = Path(__file__).with_name("presets")
