"""Where a reproduction reads and writes. It reaches notebooks by environment, as nbval needs."""

import json
import os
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

    @classmethod
    def from_environment(cls) -> "Options":
        return cls(**json.loads(os.environ.get(_VARIABLE, "{}")))

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    def out_folder(self, profile: str) -> Path:
        return Path(self.out or workspace() / "figures" / profile)

    def store_folder(self, profile: str) -> Path:
        return Path(self.store or workspace() / "data" / "runs" / profile)
