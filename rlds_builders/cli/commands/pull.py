from typing import Annotated

import typer

from rlds_builders.cli import options


def run(
    src: Annotated[str, typer.Argument(help="A dataset in a shared directory or at a URL.")],
    dst: Annotated[str, typer.Argument(help="The local output path.")],
    overwrite: options.OverwriteOption = False,
    follow_links: options.FollowLinksOption = None,
) -> None:
    """Copy a shared dataset to this machine, and verify its checksums.

    rlds-builders pull shared/team/hopper data/hopper
    """
    from rlds_builders.sharing.transfer import pull

    print(pull(src, dst, overwrite=overwrite, follow_links=follow_links))
