"""Selecting the preset for RoboTwin 2, which has two file layouts."""

from rlds_builders.configs import PRESETS
from rlds_builders.configuration.config_model import ConfigFile, get_config_model
from rlds_builders.configuration.yaml_files import load_yaml
from rlds_builders.episodes.field_patterns import is_pattern_match
from rlds_builders.formats.source import Source

_PRESET_NAMES = ("robotwin", "robotwin_joint_action")


def apply_preset(config: ConfigFile, source: Source) -> ConfigFile:
    """Return `config` merged into the RoboTwin preset whose input fields `source` has.

    `config` is returned unchanged unless it is the `robotwin` preset itself, or has the `openx` profile and selects no
    fields.
    """
    if config.profile != "openx" or config.function or config.keep is not None:
        return config
    presets = [load_yaml(PRESETS / f"{name}.yaml", get_config_model()) for name in _PRESET_NAMES]
    overrides = {key: getattr(config, key) for key in config.model_fields_set}
    if config.steps == presets[0].steps:
        overrides = {key: value for key, value in overrides.items() if value != getattr(presets[0], key)}
    elif config.steps:
        return config
    dropped_names = [name for name in config.drop if not config.steps or name not in presets[0].drop]
    for preset in presets:
        input_names_by_path = {path: rule.sources or [] for path, rule in preset.steps.items()}
        names = [name for rule_inputs in input_names_by_path.values() for name in rule_inputs]
        if all(any(is_pattern_match(name, path) for path in source.schema.steps) for name in names):
            step_rules = {
                path: rule
                for path, rule in preset.steps.items()
                if not any(is_pattern_match(name, input_names_by_path[path][0]) for name in dropped_names)
            }
            return preset.model_copy(update=overrides | {"steps": step_rules, "drop": preset.drop + dropped_names})
    return config
