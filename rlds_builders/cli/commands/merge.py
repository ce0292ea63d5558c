from typing import Annotated

import typer

from rlds_builders.cli import options


def run(
    srcs: Annotated[list[str], typer.Argument(metavar="SRC...", help="Two or more datasets, in any formats.")],
    dst: Annotated[str, typer.Argument(help="The output path for the merged dataset.")],
    force: Annotated[bool, typer.Option("--force", help="Merge even if the stored environments differ.")] = False,
    *,
    read_options: options.ReadOptionGroup,
    write_options: options.WriteOptionGroup,
) -> None:
    """Concatenate datasets that have the same fields into a new dataset.

    rlds-builders merge monday.hdf5 tuesday.hdf5 out/both
    """
    from rlds_builders.api.conversion import convert
    from rlds_builders.api.dataset_merge import merge
    from rlds_builders.errors import UsageError
    from rlds_builders.formats.metadata_merge import MERGED_KEY

    if len(srcs) < 2:
        raise UsageError(
            f"merge takes two or more datasets before the output path; got {len(srcs)}. To write one dataset, use "
            "convert."
        )
    open_options, convert_options = write_options.partition_keywords(read_options)
    merged_dataset = merge(
        [options.open_dataset(src, open_options) for src in srcs], force=force, workers=read_options.workers
    )
    summary = f"Merged {len(srcs)} datasets and renumbered their episodes."
    if differing_keys := sorted(
        {str(key) for source_metadata in merged_dataset.metadata.get(MERGED_KEY, []) for key in source_metadata}
    ):
        summary += f"\nMetadata that they do not share is kept in the list `{MERGED_KEY}`: {', '.join(differing_keys)}."
    print(summary, convert(merged_dataset, dst, **convert_options), sep="\n")
