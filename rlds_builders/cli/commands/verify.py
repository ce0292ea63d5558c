from typing import TYPE_CHECKING, Annotated

import typer

from rlds_builders.cli import options

if TYPE_CHECKING:
    from rlds_builders.building.source_factory import DatasetLike


def run(
    a: Annotated[str, typer.Argument(help="A dataset in any format. The reading options apply only to this one.")],
    b: Annotated[str, typer.Argument(help="The dataset to compare with, in any format.")],
    min_psnr: Annotated[
        float | None, typer.Option(metavar="DB", help="The minimum PSNR of each frame of lossy video. Default: 25.")
    ] = None,
    marks: options.MarksOption = None,
    *,
    read_options: options.ReadOptionGroup,
    change_options: options.ChangeOptionGroup,
) -> None:
    """Check that two datasets have the same episodes and metadata, except for the specified changes.

    rlds-builders verify hopper.hdf5 out/hopper
    rlds-builders verify demos out/clean --exclude 3,7 --trim-idle
    """
    from rlds_builders.api.verification import read_recorded_options, verify

    # If `a` is passed as a path, `verify` reads it with the options that were recorded when `b` was converted.
    a_input: DatasetLike = a
    if read_options != options.ReadOptionGroup(workers=read_options.workers):
        open_options = read_options.to_keywords()
        # `--skip-bad` and `--split` only select episodes, so the options recorded in `b` still apply.
        if read_options == options.ReadOptionGroup(
            workers=read_options.workers, skip_bad=read_options.skip_bad, split=read_options.split
        ):
            open_options |= read_recorded_options(a, b)
        a_input = options.open_dataset(a, open_options)
    verification = verify(
        a_input, b, min_psnr=min_psnr, marks=marks, workers=read_options.workers, **vars(change_options)
    )
    print(verification)
    raise typer.Exit(0 if verification else 1)
