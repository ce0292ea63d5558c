from typing import Annotated

import typer

from rlds_builders.cli import options


def run(
    src: Annotated[str, typer.Argument(help="A local dataset in any format.")],
    dst: Annotated[str, typer.Argument(help="A directory or URL for the copy, such as s3://bucket/team/hopper.")],
    overwrite: options.OverwriteOption = False,
    follow_links: options.FollowLinksOption = None,
    from_format: options.FromFormatOption = None,
    option: options.FormatOptions = None,
) -> None:
    """Copy a dataset, with checksums, to a shared directory or URL.

    rlds-builders push out/hopper shared/team/hopper
    """
    from rlds_builders.sharing.transfer import push

    print(
        push(
            src,
            dst,
            overwrite=overwrite,
            follow_links=follow_links,
            format=from_format,
            **options.parse_format_options(option),
        )
    )
