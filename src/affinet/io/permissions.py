"""Creating a result that nobody can read who could not read its input."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_OWNER, _GROUP, _OTHERS = 0o600, 0o060, 0o006


def _acl(path: Path) -> bytes | None:
    """Linux's access control list. Where there is one, the group's bits are only its mask."""
    try:
        return os.getxattr(path, "system.posix_acl_access")
    except (OSError, AttributeError):
        return None


def _create(path: Path, mode: int) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))


def create_as_private_as(path: Path, source: Path, folders: Sequence[Path] = ()) -> None:
    """Create an empty file with the usual permissions, less those of who cannot read ``source``.

    Args:
        folders: Folders that hold ``source``. Whoever cannot enter one cannot read it either.
    """
    _create(path, 0o666)  # This shows what the umask and the folder give a new file.
    usual, inherited = path.stat(), _acl(path)
    mode, groups = stat.S_IMODE(usual.st_mode), set()
    for place in source, *folders:
        status, acl = place.stat(), _acl(place)
        needed = stat.S_IROTH if place is source else stat.S_IXOTH
        by_others, by_group = status.st_mode & needed, status.st_mode & needed << 3
        if by_others and by_group and (acl is None or place is not source):
            continue
        groups.add(status.st_gid)
        if not by_group or acl != inherited or len(groups) > 1:
            mode &= _OWNER
        elif not by_others:
            mode &= _OWNER | _GROUP
    if not groups:
        return
    # Someone may have opened the empty file already, and could then read it later.
    path.unlink()
    _create(path, _OWNER)
    with suppress(OSError):  # Only its members can give a file to a group. It then stays private.
        if mode & (_GROUP | _OTHERS) and (group := groups.pop()) != usual.st_gid:
            os.chown(path, -1, group)
        path.chmod(mode | _OWNER)
