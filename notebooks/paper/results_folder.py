"""Writes a reproduction's files, and replaces none that someone else wrote or edited."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from safl.errors import SaflError
from safl.files import atomic_file, workspace

_WRITTEN = ".written.json"  # the checksum of each file that safl wrote here


@dataclass(frozen=True)
class ResultsFolder:
    path: Path

    def write(self, name: str, content: str | bytes) -> None:
        content = content.encode() if isinstance(content, str) else content
        (file := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        if self._is_safls:
            file.write_bytes(content)
            return
        with FileLock(self.path / ".written.lock"):  # two notebooks may run at once
            self.refuse_if_taken(name)
            written = self._written() | {name: _checksum(content)}
            file.write_bytes(content)
            with atomic_file(self.path / _WRITTEN) as listing:
                listing.write(json.dumps(written).encode())

    def refuse_if_taken(self, name: str) -> None:
        file = self.path / name
        if self._is_safls or not file.exists():
            return
        if self._written().get(name) != _checksum(file.read_bytes()):
            raise SaflError(
                f"{file} is not as safl wrote it, and would be replaced. Move it, or choose "
                "another --out."
            )

    @property
    def _is_safls(self) -> bool:
        """The default folders hold only what is generated, some of it from Git."""
        names = ("paper", "quick", "drafts")
        return self.path.resolve() in [workspace().resolve() / "figures" / name for name in names]

    def _written(self) -> dict[str, str]:
        listing = self.path / _WRITTEN
        return json.loads(listing.read_bytes()) if listing.exists() else {}


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
