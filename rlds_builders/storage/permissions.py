"""Copying of a local file's permissions to its replacement."""

import os
from contextlib import suppress
from pathlib import Path
from stat import S_IMODE, S_IRWXG, S_IRWXO


def copy_permissions(source: Path, target: Path) -> None:
    """Copy the mode and group of `source` to `target`, and also the owner if this process has that permission.

    If the user is not a member of that group, the group permissions of `target` are limited to the permissions that
    `source` grants to other users.
    """
    source_stat = source.stat()
    mode = S_IMODE(source_stat.st_mode)
    with suppress(OSError, AttributeError):  # Windows has no chown.
        os.chown(target, -1, source_stat.st_gid)
        os.chown(target, source_stat.st_uid, -1)
    if target.stat().st_gid != source_stat.st_gid:
        mode &= ~S_IRWXG | (mode & S_IRWXO) << 3
    with suppress(OSError):  # Some file systems have no modes.
        target.chmod(mode)
