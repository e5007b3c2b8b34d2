"""Where files are, and how to write one whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_PACKAGE = Path(__file__).parent
_IN_WHEEL = (_PACKAGE / "bundled").is_dir()


def resource(name: str) -> Path:
    """A file or folder that ships with safl, named as in the checkout."""
    return (_PACKAGE / "bundled" if _IN_WHEEL else _PACKAGE.parent) / name


def workspace() -> Path:
    """Where figures/ and data/ go: the checkout or, for an installed wheel, the working folder."""
    return Path.cwd() if _IN_WHEEL else _PACKAGE.parent


def cache_root() -> Path:
    import platformdirs

    return Path(os.environ.get("SAFL_CACHE_DIR") or platformdirs.user_cache_dir("safl")).resolve()


@contextmanager
def atomic_file(target: Path) -> Iterator[BinaryIO]:
    """Yields a draft that replaces `target` on success, so a kill never leaves half of one."""
    draft = target.with_name(f".{target.name}.draft")
    with draft.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    draft.replace(target)


@contextmanager
def atomic_folder(target: Path, replace: bool) -> Iterator[Path]:
    """As `atomic_file`. Without `replace`, a folder that is already there stays."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".draft-", dir=target.parent))
    try:
        (scratch / "new").mkdir()
        yield scratch / "new"
        if replace:
            with suppress(FileNotFoundError):
                target.rename(scratch / "old")
        try:
            (scratch / "new").rename(target)
        except OSError:
            if not target.is_dir():  # otherwise another process finished the same work first
                raise
    finally:
        _keep_what_is_not_replaced(scratch / "old", target)
        shutil.rmtree(scratch)


def _keep_what_is_not_replaced(old: Path, target: Path) -> None:
    """Such as a user's notes or, if the new folder never got there, everything."""
    for path in old.glob("*"):
        target.mkdir(exist_ok=True)
        if not (target / path.name).exists():
            path.rename(target / path.name)


@contextmanager
def claim(folder: Path) -> Iterator[bool]:
    """Yields whether this process now has the folder to itself. A kill frees it."""
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        with suppress(OSError):  # Windows cannot remove an open file
            (folder / ".lock").unlink()
        lock.release()
