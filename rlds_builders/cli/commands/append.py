from typing import Annotated

import typer

from rlds_builders.cli import options


def run(
    srcs: Annotated[list[str], typer.Argument(metavar="SRC...", help="Datasets in any formats.")],
    dst: Annotated[str, typer.Argument(help="The existing dataset that receives the episodes.")],
    into: Annotated[
        str | None, typer.Option(metavar="SPLIT", help="The split to add to. Default: each episode's current split.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Append even if the stored environments differ.")] = False,
    *,
    read_options: options.ReadOptionGroup,
) -> None:
    """Atomically add the episodes of other datasets to an existing dataset.

    rlds-builders append monday.hdf5 tuesday.hdf5 out/hopper
    rlds-builders append held_out.hdf5 out/hopper --into test
    """
    from rlds_builders.api.dataset_append import append

    open_options = read_options.to_keywords()
    print(
        append([options.open_dataset(src, open_options) for src in srcs], dst, into=into, force=force, **open_options)
    )
