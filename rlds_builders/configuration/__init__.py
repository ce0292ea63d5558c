"""Configs and profiles: user-requested changes, applied as transforms of a source."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlds_builders.building.source_factory import COMMON_OPTION_NAMES, DatasetLike, OpenedDataset, locate_dataset
from rlds_builders.configuration.options import GENERAL_OPTIONS, list_change_options
from rlds_builders.configuration.options import ConfigLike as ConfigLike
from rlds_builders.errors import Error
from rlds_builders.formats import registry
from rlds_builders.formats.source import Source
from rlds_builders.option_syntax import format_flags

if TYPE_CHECKING:
    from rlds_builders.configuration.loaded_config import LoadedConfig


def load_requested_config(config: ConfigLike | None = None, **keys: Any) -> "LoadedConfig | None":
    """Load `config`, with `keys` overriding its keys.

    Return None, without importing pydantic, if `config` and all values of `keys` are None.
    """
    if config is None and all(value is None for value in keys.values()):
        return None
    from rlds_builders.configuration.loaded_config import LoadedConfig

    return LoadedConfig.load(config, **keys)


def pop_config(
    keywords: dict[str, Any], dataset_input: DatasetLike, format_name: str | None, sink_class: Any
) -> "LoadedConfig | None":
    """Remove the change options from the `keywords` of a conversion, and return the config that they form, or None.

    The operations are slow to import, so they are imported only if `keywords` has an option that is accepted by neither
    `sink_class` nor the source class of `dataset_input`.
    """
    option_names = {name for name, value in keywords.items() if value is not None}
    option_names -= {*COMMON_OPTION_NAMES, *registry.get_option_parameters(sink_class)}
    if (
        option_names
        and not option_names & GENERAL_OPTIONS.keys()
        and not isinstance(dataset_input, OpenedDataset | Source)
    ):
        with suppress(Error):  # Opening `dataset_input` reports the error, unless an option selects another format.
            option_names -= registry.get_option_parameters(
                locate_dataset(dataset_input, format_name)[1].load_source_class()
            ).keys()
    return (
        load_requested_config(**{name: keywords.pop(name, None) for name in list_change_options()})
        if option_names
        else None
    )


def list_training_advice(
    original_source: Source, written_source: Source, version_directory: Path, config: "LoadedConfig | None"
) -> list[str]:
    """Return summary lines on how to train on `written_source`, which is stored in `version_directory`."""
    if config and config.model.profile == "openx":
        from rlds_builders.configuration.trainer_settings import format_trainer_settings

        dataset_directory = version_directory.absolute().parent
        return format_trainer_settings(written_source, dataset_directory.name, str(dataset_directory.parent))
    contains_demos = original_source.info.capabilities.contains_demos
    return [
        f"To train Octo or OpenVLA on these demos, convert them with {format_flags(profile='openx')}."
    ] * contains_demos
