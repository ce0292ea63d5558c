from typing import Annotated

import typer

from rlds_builders.cli import options
from rlds_builders.errors import import_extra


def run(
    path: Annotated[str, typer.Argument(help="A dataset in any format. It is never modified.")],
    marks: Annotated[
        str | None, typer.Option(metavar="FILE", help="The file that stores the marks. Default: PATH.marks.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DST", help="The output path of Export. Default: PATH_cleaned.")
    ] = None,
    no_check: Annotated[bool, typer.Option("--no-check", help="Do not run check, which reads all data.")] = False,
    host: options.HostOption = "127.0.0.1",
    port: options.PortOption = 0,
    *,
    read_options: options.ReadOptionGroup,
    write_options: options.WriteOptionGroup,
) -> None:
    """Review episodes in a browser, and keep, reject or tag them.

    rlds-builders view demos
    """
    import_extra("rlds_builders.viewer.server", "web")
    from rlds_builders.building.execution import Execution
    from rlds_builders.viewer.server import AppServer
    from rlds_builders.viewer.view_app import ViewApp

    open_options, convert_options = write_options.partition_keywords(read_options)
    source = options.open_dataset(path, open_options).source
    with ViewApp(source, Execution(read_options.workers), marks, out, not no_check, **convert_options) as app:
        server = AppServer("view", app.routes, host, port)
        print(f"Marks are saved in {app.marks_store.path}\n{server.startup_message}", flush=True)
        server.run_until_stopped()
