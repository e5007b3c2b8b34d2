"""Where files are, and how to write a folder whole or not at all."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PACKAGE = Path(__file__).parent
_IN_WHEEL = (_PACKAGE / "bundled").is_dir()


def resource(name: str) -> Path:
    """A folder that ships with safl, named as in the checkout."""
    return (_PACKAGE / "bundled" if _IN_WHEEL else _PACKAGE.parent) / name


def workspace() -> Path:
    """Where figures/ and data/ go: the checkout or, for an installed wheel, the working folder."""
    return Path.cwd() if _IN_WHEEL else _PACKAGE.parent


@contextmanager
def atomic_folder(target: Path, replace: bool) -> Iterator[Path]:
    """Yields a draft that becomes `target` on success, so a kill never leaves half of one."""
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
        shutil.rmtree(scratch)
