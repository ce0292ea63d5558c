import json
import sys
from typing import Annotated

import typer

from rlds_builders.cli import options
from rlds_builders.errors import UsageError, format_count


def run(
    path: Annotated[str, typer.Argument(help="A dataset in any format.")],
    list_episodes: Annotated[
        bool, typer.Option("--episodes", help="List the episodes instead of printing the summary.")
    ] = False,
    csv: Annotated[str | None, typer.Option(metavar="FILE", help="Write the episode list to a new CSV file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary or the episode list as JSON.")] = False,
    html: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Also write an HTML report with histograms and an episode player."),
    ] = None,
    *,
    read_options: options.ReadOptionGroup,
) -> None:
    """Show a dataset's schema, counts, endings, returns and size, or list its episodes.

    rlds-builders inspect hopper.hdf5 --html report.html
    rlds-builders inspect demos --episodes
    """
    from rlds_builders.inspection.dataset_inspection import inspect

    if list_episodes or csv:
        if html or (csv and as_json):
            raise UsageError(
                "--html cannot be combined with --episodes or --csv, and --csv cannot be combined with --json. "
                "Run inspect once for each output."
            )
        _list_episodes(path, read_options, csv, as_json)
        return
    if read_options.skip_bad:
        summary = inspect(
            options.open_dataset(path, read_options.to_keywords()), html=html, workers=read_options.workers
        )
    else:
        summary = inspect(path, html=html, **read_options.to_keywords())
    print(json.dumps(summary.to_json(), indent=2) if as_json else summary)
    if html:
        print(f"Wrote {html}", file=sys.stderr if as_json else sys.stdout)


def _list_episodes(path: str, read_options: options.ReadOptionGroup, csv_path: str | None, as_json: bool) -> None:
    from rlds_builders.building.execution import Execution
    from rlds_builders.inspection import table_text
    from rlds_builders.inspection.episode_table import build_episode_table
    from rlds_builders.inspection.value_formatting import to_json_value
    from rlds_builders.storage.paths import as_path, write_atomically

    if csv_path and as_path(csv_path).exists():  # The file may contain instructions that a user has edited.
        raise UsageError(f"{csv_path} exists already. Pass another path to --csv, or delete the file.")
    table = build_episode_table(
        options.open_dataset(path, read_options.to_keywords()).source, Execution(read_options.workers)
    )
    if csv_path:
        with write_atomically(as_path(csv_path)) as file:
            file.write(table_text.to_csv(table))
        print(f"Wrote {format_count(len(table), 'episode')} to {csv_path}")
    else:
        print(json.dumps(to_json_value(table.to_pylist()), indent=2) if as_json else table_text.format_table(table))
