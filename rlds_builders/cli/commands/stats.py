import json
import sys
from typing import Annotated

import typer

from rlds_builders.cli import options


def run(
    path: Annotated[str, typer.Argument(help="A dataset in any format.")],
    field: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Include only this step field or group. May be repeated.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every dimension in full.")] = False,
    *,
    read_options: options.ReadOptionGroup,
) -> None:
    """Print the count, mean, std, min, max, and 1st and 99th percentiles of each step field.

    rlds-builders stats hopper.hdf5 --field action
    """
    from rlds_builders.loading.data_selection import uses_only_train_split

    dataset = options.open_dataset(path, read_options.to_keywords())
    stats = dataset.stats(field or None)
    if uses_only_train_split(dataset.source):
        print("Only the split train is counted. Select other splits with --split.", file=sys.stderr)
    print(json.dumps(stats.to_json()) if as_json else stats)
