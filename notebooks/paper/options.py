"""Where a reproduction reads and writes. It reaches notebooks by environment, as nbval needs."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from safl.files import workspace

_VARIABLE = "SAFL_REPRODUCE"


@dataclass(frozen=True)
class Options:
    out: str | None = None
    store: str | None = None
    fresh_since: float = 0.0
    stored_only: bool = False
    device: str | None = None
    workers: int | None = None
    is_command: bool = False  # whoever runs `safl reproduce` has asked for the training

    @classmethod
    def from_environment(cls) -> Options:
        return cls(**json.loads(os.environ.get(_VARIABLE, "{}")))

    def in_environment(self) -> AbstractContextManager[None]:
        return variable_set(_VARIABLE, json.dumps(asdict(self)))

    def out_folder(self, profile: str) -> Path:
        return Path(self.out or workspace() / "figures" / profile)

    def store_folder(self, profile: str) -> Path:
        return Path(self.store or workspace() / "data" / "runs" / profile)


@contextmanager
def variable_set(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
