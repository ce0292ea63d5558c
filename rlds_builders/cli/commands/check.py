import json
from typing import Annotated

import typer

from rlds_builders.cli import options


def run(
    path: Annotated[str, typer.Argument(help="A dataset in any format.")],
    strict: Annotated[bool, typer.Option("--strict", help="Also exit with status 1 if there are warnings.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    *,
    read_options: options.ReadOptionGroup,
) -> None:
    """Check for bad demos, corrupt files, RLDS rule violations, NaN and suspect boundaries.

    rlds-builders check demos
    rlds-builders check hopper.hdf5 --strict --json
    """
    from rlds_builders.inspection.dataset_check import check

    check_result = check(path, **read_options.to_keywords())
    print(json.dumps(check_result.to_json(), indent=2) if as_json else check_result)
    raise typer.Exit(1 if check_result.errors or (strict and check_result.warnings) else 0)
