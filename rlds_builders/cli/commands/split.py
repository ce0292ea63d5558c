from typing import Annotated

import typer

from rlds_builders.cli import options


def run(
    src: Annotated[str, typer.Argument(help="A dataset in any format.")],
    dst: Annotated[str, typer.Argument(help="The output path for the dataset with its new splits.")],
    sizes: Annotated[
        list[str],
        typer.Argument(metavar="NAME=SIZE...", help="The split sizes, such as train=90% val=10% or train=900 val=100."),
    ],
    seed: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Assign episodes at random with this seed. Default: in order."),
    ] = None,
    *,
    read_options: options.ReadOptionGroup,
    write_options: options.WriteOptionGroup,
) -> None:
    """Partition a dataset's episodes into named splits, and write the result.

    rlds-builders split hopper.hdf5 out/split train=90% val=10% --seed 0
    """
    from rlds_builders.api.conversion import convert
    from rlds_builders.errors import UsageError
    from rlds_builders.transforms.episode_filters import parse_size

    sizes_by_split = {}
    for assignment in (assignment for argument in sizes for assignment in argument.split(",") if assignment.strip()):
        name, separator, size_text = map(str.strip, assignment.partition("="))
        if not separator or name in sizes_by_split:
            raise UsageError(f"Expected each split once, as NAME=SIZE such as train=90%; got {assignment!r}.")
        sizes_by_split[name] = parse_size(size_text)
    open_options, convert_options = write_options.partition_keywords(read_options)
    dataset = options.open_dataset(src, open_options)
    split_dataset = dataset.with_splits(sizes_by_split, seed)
    count_labels = [f"{name}: {episode_count:,}" for name, episode_count in split_dataset.splits.items()]
    count_labels += [f"omitted: {len(dataset) - len(split_dataset):,}"] * (len(split_dataset) < len(dataset))
    print(f"Episodes in {', '.join(count_labels)}.", convert(split_dataset, dst, **convert_options), sep="\n")
