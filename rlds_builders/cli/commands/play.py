from pathlib import Path
from typing import Annotated

import typer

from rlds_builders.cli import options
from rlds_builders.errors import format_count, import_extra


def run(
    env: Annotated[str, typer.Argument(help="A Gymnasium ID, or a factory as module:name or file.py:name.")],
    dst: Annotated[str, typer.Argument(help="The RLDS dataset to create or append to.")],
    controls: Annotated[Path | None, typer.Option(metavar="YAML", help="A file that maps keys to actions.")] = None,
    rate: Annotated[
        float | None,
        typer.Option(min=0, max=1000, metavar="N", help="Steps per second, or 0 for one step per key press."),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Use consecutive episode seeds from N. Default: random seeds."),
    ] = None,
    option: Annotated[
        list[str] | None,
        typer.Option("--option", "-o", metavar="NAME=VALUE", help="An argument of the environment. May be repeated."),
    ] = None,
    host: options.HostOption = "127.0.0.1",
    port: options.PortOption = 0,
) -> None:
    """Record episodes that people play in a browser.

    rlds-builders play CartPole-v1 out/played
    """
    import_extra("rlds_builders.viewer.server", "web")
    from rlds_builders.viewer.play_app import PlayApp
    from rlds_builders.viewer.server import AppServer

    app = PlayApp(env, dst, options.parse_format_options(option), controls, rate, seed)
    server = AppServer("play", app.routes, host, port)
    print(server.startup_message, flush=True)
    server.run_until_stopped()
    print(f"Added {format_count(app.stored_count, 'episode')} to {app.path}")
