from typing import Annotated

import typer

from rlds_builders.cli import options


def run(
    src: Annotated[str, typer.Argument(help="A dataset in any format.")],
    dst: Annotated[str, typer.Argument(help="The output path for the matching episodes.")],
    min_return: Annotated[
        float | None, typer.Option(metavar="R", help="Keep episodes with a return of at least R.")
    ] = None,
    max_return: Annotated[
        float | None, typer.Option(metavar="R", help="Keep episodes with a return of at most R.")
    ] = None,
    min_length: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Keep episodes of at least N actions.")
    ] = None,
    max_length: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Keep episodes of at most N actions.")
    ] = None,
    ending: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND",
            help="Keep episodes with this ending: terminated, truncated, neither, invalid or valid. May be repeated.",
        ),
    ] = None,
    sample: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Keep a random sample of the matching episodes, such as 100, 0.1 or 10%."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="The seed for --sample.")] = 0,
    *,
    read_options: options.ReadOptionGroup,
    write_options: options.WriteOptionGroup,
) -> None:
    """Write the episodes that meet all conditions to a new dataset.

    rlds-builders filter hopper.hdf5 out/long --min-length 50
    rlds-builders filter hopper.hdf5 out/tenth --sample 10% --seed 1
    """
    from rlds_builders.api.conversion import convert
    from rlds_builders.errors import DataError
    from rlds_builders.transforms.episode_filters import parse_size

    open_options, convert_options = write_options.partition_keywords(read_options)
    dataset = options.open_dataset(src, open_options)
    filtered_dataset = dataset.filter(
        min_return=min_return,
        max_return=max_return,
        min_length=min_length,
        max_length=max_length,
        ending=ending or None,
    )
    if sample is not None:
        filtered_dataset = filtered_dataset.sample(parse_size(sample), seed)
    if not len(filtered_dataset):
        raise DataError(
            f"{src}: none of its {len(dataset):,} episodes meets the conditions, so nothing was written. Widen the "
            "limits, or list the returns, lengths and endings with `inspect --episodes`."
        )
    print(
        f"Kept {len(filtered_dataset):,} of {len(dataset):,} episodes.",
        convert(filtered_dataset, dst, **convert_options),
        sep="\n",
    )
