"""Writing a file so that it is either whole or not there."""

import errno
import hashlib
import os
import secrets
import time
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CLAIM_TRIES, _CLAIM_PAUSE = 40, 0.05  # A claim is held only for one rename.


def _failed_write(error: OSError, path: Path, cause: str | None = None) -> OSError:
    return OSError(error.errno, f"cannot be written: {cause or error.strerror or error}", str(path))


def _is_about(error: OSError, partial: Path) -> bool:
    if error.filename is None:  # As for a full disk. A network's errors have their own classes.
        return type(error) in (OSError, PermissionError)
    return str(partial) in (str(error.filename), str(error.filename2))


def _flush(partial: Path) -> None:
    with partial.open("rb+") as written:
        os.fsync(written.fileno())


def hidden_beside(path: Path) -> Path:
    return path.with_name(f".partial-{secrets.token_hex(6)}{path.suffix}")


@contextmanager
def standing_in(partial: Path, path: Path) -> Iterator[None]:
    """Make the folder of both. Inside, a failed write to ``partial`` names ``path``."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = "is no folder" if error.errno == errno.EEXIST else f"({error.strerror})"
        raise _failed_write(error, path, f"{error.filename} {cause}") from error
    try:
        yield
    except OSError as error:
        if _is_about(error, partial):
            raise _failed_write(error, path) from error
        raise


@contextmanager
def partial_path(path: Path) -> Iterator[Path]:
    """Yield a hidden name beside ``path``, gone after the block. A failed write names ``path``."""
    partial = hidden_beside(path)
    try:
        with standing_in(partial, path):
            yield partial
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a hidden name beside ``path``, which replaces ``path`` if the block succeeds."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder; give a file name")
    with partial_path(path) as partial:
        yield partial
        _flush(partial)
        partial.replace(path)


def rename_if_free(partial: Path, path: Path) -> bool:
    """Give a file from :func:`partial_path` a name, unless another has it or gets there first."""
    if os.path.lexists(path):
        return False
    _flush(partial)
    try:
        os.link(partial, path)
    except FileExistsError:
        return False
    except OSError:  # FAT and many network shares have no hard links.
        return _rename_under_claim(partial, path)
    return True


def _rename_under_claim(partial: Path, path: Path) -> bool:
    """Only one process can make the hidden claim. One left by a crash costs only that name."""
    name = os.fsencode(unicodedata.normalize("NFC", path.name).casefold())
    claim = path.with_name(f".claim-{hashlib.sha256(name).hexdigest()[:16]}")
    for _ in range(_CLAIM_TRIES):  # Wait, so that the caller can see what got the name.
        with suppress(FileExistsError):
            claim.touch(exist_ok=False)
            break
        time.sleep(_CLAIM_PAUSE)
    else:
        return False
    try:
        if free := not os.path.lexists(path):
            partial.replace(path)
        return free
    finally:
        claim.unlink(missing_ok=True)
