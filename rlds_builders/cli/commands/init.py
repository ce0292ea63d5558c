import shlex
from pathlib import Path
from typing import Annotated

import typer

from rlds_builders.cli import options
from rlds_builders.errors import AmbiguousMappingError, UsageError
from rlds_builders.formats.dataset_names import as_tfds_name

_NON_CONFIG_OPTIONS = ("format", "skip_bad", "workers")


def run(
    src: Annotated[str, typer.Argument(help="A dataset in any format.")],
    dst: Annotated[
        str | None,
        typer.Argument(help="The output path, or - for standard output. Default: NAME.yaml, or NAME_dataset/."),
    ] = None,
    builder: Annotated[
        bool, typer.Option("--builder", help="Write a TFDS builder directory that contains the config.")
    ] = False,
    *,
    read_options: options.ReadOptionGroup,
) -> None:
    """Write a commented config for a dataset, to edit and pass to convert --config.

    rlds-builders init hopper.hdf5
    rlds-builders init hopper.hdf5 --builder
    """
    from rlds_builders.building.execution import Execution
    from rlds_builders.building.source_factory import locate_dataset
    from rlds_builders.building.source_scan import scan_source
    from rlds_builders.configuration.builder_directory import write_builder_directory
    from rlds_builders.configuration.config_templates import format_mapping_config, format_starter_config

    open_options = read_options.to_keywords()
    source_options = {
        name: value for name, value in open_options.items() if value is not None and name not in _NON_CONFIG_OPTIONS
    }
    path, format = locate_dataset(src, read_options.from_format, **source_options)
    try:
        source = options.open_dataset(src, open_options).source
        config_text = format_starter_config(
            scan_source(source, Execution(read_options.workers)), format.name, source_options
        )
    except AmbiguousMappingError as error:
        if builder:
            raise
        config_text = format_mapping_config(format.name, source_options, str(error))
    name = as_tfds_name(path.resolve().name if path.is_dir() else path.stem)
    if dst == "-":
        print(config_text, end="")
        return
    output_path = Path(dst or (f"{name}_dataset" if builder else f"{name}.yaml")).expanduser()
    if builder:
        write_builder_directory(source, format.name, config_text, output_path)
        print(f"Wrote {output_path}. Edit its config.yaml and README.md, then run `tfds build` in it.")
        return
    if output_path.exists():
        raise UsageError(f"{output_path} exists already. Choose another path.")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_text(config_text, encoding="utf-8")
    command = shlex.join(["rlds-builders", "convert", src, f"out/{name}", "--config", str(output_path)])
    command += " --skip-bad" * read_options.skip_bad
    print(f"Wrote {output_path}. Edit it, then run:\n  {command}")
