"""Loading a config and applying its changes to a source."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_factory import DatasetLike, OpenedDataset
from rlds_builders.building.source_scan import scan_source
from rlds_builders.configs import PRESETS
from rlds_builders.configuration import ConfigLike, libero, openx, robotwin, split_assignment
from rlds_builders.configuration.alignment import UnpaddedSource, shift_fields
from rlds_builders.configuration.config_model import ConfigFile, ImageSettings, get_config_model
from rlds_builders.configuration.field_plan import plan_fields
from rlds_builders.configuration.named_function import NamedFunction
from rlds_builders.configuration.openx_frames import with_rgb_cameras
from rlds_builders.configuration.yaml_files import load_yaml, validate_tree
from rlds_builders.episodes.headers import ABSENT
from rlds_builders.episodes.schema import is_in_group, select_by_prefix
from rlds_builders.errors import DataError, UsageError
from rlds_builders.formats.field_errors import AmbiguousFieldError
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.operations.base import OperationContext
from rlds_builders.operations.pipeline import apply_operations, describe_context, get_stored_delta_dimensions
from rlds_builders.operations.registry import list_operation_options
from rlds_builders.storage.paths import PathLike, as_path
from rlds_builders.transforms.common_options import as_source
from rlds_builders.transforms.derived_metadata import regenerate_metadata
from rlds_builders.transforms.float32_rounding import round_to_float32
from rlds_builders.transforms.mapped_source import MappedSource
from rlds_builders.transforms.projected_source import project_fields


@dataclass(frozen=True)
class LoadedConfig:
    """A validated config that the user specified, as `model`, and the `path` of its file, or None.

    A config that is stored in a dataset's provenance is never loaded into this class, so its `function` never runs.
    """

    model: ConfigFile
    path: Path | None = None

    @classmethod
    def load(cls, config: ConfigLike | None = None, resize: Any = None, **keys: Any) -> Self:
        """Load `config`, a path, preset name or mapping, overridden by `resize` and the `keys` that are not None."""
        path = None if config is None or isinstance(config, Mapping) else _resolve_config_path(config)
        model_class = get_config_model()
        config_model = load_yaml(path, model_class) if path else validate_tree(config or {}, model_class, "config")
        overrides = validate_tree(
            {key: value for key, value in keys.items() if value is not None}, model_class, "option"
        )
        config_updates = {key: getattr(overrides, key) for key in overrides.model_fields_set}
        if "images" in config_updates:
            quality_reset = {"quality": None} if overrides.images.codec != "jpeg" else {}
            config_updates["images"] = config_model.images.model_copy(
                update=quality_reset | overrides.images.specified_values
            )
        if resize is not None:
            resize_settings = validate_tree({"resize": resize}, ImageSettings, "option")
            config_updates["images"] = config_updates.get("images", config_model.images).model_copy(
                update=resize_settings.specified_values
            )
        for key, option in list_operation_options().items():
            if path and option.is_path and isinstance(value := getattr(config_model, key), str) and "://" not in value:
                config_updates.setdefault(key, str(path.parent / value))
        config_model = config_model.model_copy(update=config_updates)
        config_model.list_operations()  # Validate dependencies between keys before the source is opened.
        return cls(config_model, path)

    def open_source(self, dataset_input: DatasetLike, execution: Execution, **options: Any) -> Source:
        """Open `dataset_input` with `model.format` and `model.options`, which `options` override. Apply no change."""
        config_options = (
            {}
            if isinstance(dataset_input, OpenedDataset | Source)
            else {"format": self.model.format, **self.model.options}
        )
        options = config_options | {name: value for name, value in options.items() if value is not None}
        while True:
            try:
                return as_source(dataset_input, execution, **options)
            except AmbiguousFieldError as error:
                if error.option in options or not self._is_option_resolved(error.option):
                    raise
                options[error.option] = error.neutral_value

    def _is_option_resolved(self, option: str) -> bool:
        """Return whether `model` makes the reader's `option` unnecessary, by setting `shift` or the field `option`."""
        if option == "shift":
            return "shift" in self.model.model_fields_set
        return bool(self.model.function or select_by_prefix(self.model.steps, option))

    def apply(self, source: Source, execution: Execution) -> Source:
        """Return `source` with the config's changes applied and added to its provenance."""
        if not self.model.changes:
            return source
        if not len(source):
            raise DataError(
                f"{source.path}: the dataset has 0 episodes; expected at least 1 to apply the config to. Check the "
                "path and the episode selection."
            )
        try:
            config = libero.apply_defaults(robotwin.apply_preset(self.model, source), source)
            changed_source, context_entries = self._apply_changes(config, scan_source(source, execution), execution)
        except UsageError as error:
            raise UsageError(f"{self.path}: {error}" if self.path else str(error)) from None
        provenance_change = {"config": config.changes} | context_entries
        provenance = changed_source.info.provenance.replace(
            changes=[*source.info.provenance.changes, provenance_change]
        )
        if config.changes_fields:
            provenance = provenance.replace(layouts={}, intact=False)
        changed_source = changed_source.with_info(*filter(None, [config.description]), provenance=provenance)
        return regenerate_metadata(changed_source, execution)

    def _apply_changes(
        self, config: ConfigFile, full_source: ScannedSource, execution: Execution
    ) -> tuple[ScannedSource, dict[str, Any]]:
        """Return `full_source` transformed by `config`, and the provenance entries that the operations computed."""
        operations, context = config.list_operations(), OperationContext(execution)
        # `function` and `steps` can change the action, which invalidates the stored delta dimensions.
        if not (config.function or config.steps):
            context.delta_dimensions = get_stored_delta_dimensions(full_source)
        source = apply_operations(
            (operation for operation in operations if operation.selects_episodes), full_source, context
        )
        is_openx = config.profile == "openx"
        if config.function:
            function = NamedFunction(config.function, self.path.parent if self.path else Path())
            source = scan_source(MappedSource(source, function, None), execution)
        if is_openx:
            source = with_rgb_cameras(source, config)
        if config.changes.keys() & {"steps", "episode", "keep", "drop", "images"}:
            source = project_fields(source, plan_fields(config, source))
        if config.shift:
            source = shift_fields(source, config.shift)
        source = apply_operations(
            (operation for operation in operations if not operation.selects_episodes), source, context
        )
        if config.float32:
            rules = [*config.steps.items(), *config.episode.items()]
            exact_paths = [path for path, rule in rules if rule.dtype == "float64"]
            exact_paths += [f"next_{path}" for path in exact_paths if is_in_group(path, "observation")]
            source = round_to_float32(source, exact_paths)
        if config.instruction or config.benchmark or is_openx:
            source = project_fields(source, openx.plan_instruction(config.instruction, source, bool(config.benchmark)))
        if is_openx:
            source = project_fields(source, openx.plan_layout(source, config))
            source = UnpaddedSource(source) if (source.index.headers["final"] != ABSENT).any() else source
            source = source.with_info(capabilities=source.info.capabilities.replace(contains_demos=False))
        splits = (
            split_assignment.evaluate_split_expressions(source, config.splits) if config.splits else source.info.splits
        )
        if is_openx or config.val_fraction is not None:
            splits = split_assignment.with_val_split(source, splits, config.val_fraction)
        if splits is not source.info.splits:
            source = split_assignment.apply_splits(source, splits)
        return source, {} if is_openx else describe_context(context)


def _resolve_config_path(config: PathLike) -> Path:
    """Return the path of the file `config`, or of the preset with that name."""
    path, preset_paths = as_path(config), {preset.stem: preset for preset in sorted(PRESETS.glob("*.yaml"))}
    if path.is_file():
        return path
    if str(config) in preset_paths:
        return preset_paths[str(config)]
    raise UsageError(f"{path}: no such config file or preset. The presets are: {', '.join(preset_paths)}.")
