from typing import Annotated

import typer

from rlds_builders.cli import options


def run(
    name: Annotated[str, typer.Argument(help="A dataset name that `list` prints, or a catalog YAML file.")],
    variant: Annotated[
        str | None, typer.Option(metavar="NAME", help="One variant of the family. Default for a YAML file: all.")
    ] = None,
    data_dir: Annotated[
        str | None, typer.Option(metavar="DIRECTORY", help="The TFDS data directory. Default: ~/tensorflow_datasets.")
    ] = None,
    mirror: Annotated[
        str | None,
        typer.Option(metavar="DIRECTORY_OR_URL", help="Fetch the files from this mirror instead of their host."),
    ] = None,
    source: Annotated[
        str | None, typer.Option(metavar="PATH", help="Build from this file or directory of shards.")
    ] = None,
    shards: Annotated[
        str | None, typer.Option(metavar="0-4,7", help="Build only the shards with these indices.")
    ] = None,
    workers: options.WorkersOption = None,
    beam: options.BeamOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Download a dataset from the catalog and build it as RLDS.

    rlds-builders build hopper-medium-v2
    rlds-builders build hopper-medium-v2 --source hopper.hdf5 --data-dir data
    """
    from rlds_builders.catalog.variant_build import prepare_variant, select_variants

    builder, variants = select_variants(name, variant, requires_single_variant=source is not None)
    settings = {"data_dir": data_dir, "mirror": mirror, "source": source, "shards": shards, "workers": workers}
    beam_options = None if beam is None else options.create_beam_executor(beam).options
    for variant_name in variants:
        print(prepare_variant(builder, variant_name, settings, beam_options, overwrite))
