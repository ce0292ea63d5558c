from typing import Annotated, Any

import typer

from rlds_builders.cli import options


def run(
    src: Annotated[str, typer.Argument(help="A dataset in any format.")],
    dst: Annotated[str, typer.Argument(help="The output path. For RLDS, its last component is the dataset name.")],
    beam: options.BeamOption = None,
    shuffle: Annotated[int | None, typer.Option(metavar="SEED", help="Store episodes in random order.")] = None,
    compress: Annotated[bool, typer.Option("--compress", help="D4RL: write gzip-compressed arrays.")] = False,
    file_format: Annotated[
        str | None,
        typer.Option(metavar="tfrecord|array_record", help="RLDS: the container format. Grain needs array_record."),
    ] = None,
    marks: options.MarksOption = None,
    *,
    read_options: options.ReadOptionGroup,
    write_options: options.WriteOptionGroup,
    change_options: options.ChangeOptionGroup,
) -> None:
    """Convert a dataset from one format to another.

    rlds-builders convert hopper.hdf5 out/hopper
    rlds-builders convert out/hopper minari/hopper-v0 --to minari
    rlds-builders convert demos out/towel --profile openx --instruction "fold it"
    rlds-builders convert demos out/clean --exclude 3,7 --trim-idle
    """
    from rlds_builders.api.conversion import convert

    convert_options: dict[str, Any] = {
        "compress": compress or None,
        "shuffle": shuffle,
        "executor": options.create_beam_executor(beam),
    }
    convert_options |= (
        {"file_format": file_format, "marks": marks}
        | vars(change_options)
        | vars(write_options)
        | read_options.to_keywords()
    )
    print(convert(src, dst, from_format=convert_options.pop("format"), **convert_options))
