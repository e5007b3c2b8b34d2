"""Many small records in one JSON Lines file. docs/results.md describes the format."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from safl.errors import SaflError
from safl.files import atomic_file
from safl.store.earlier import has_the_defaults_of_0_4
from safl.store.record import NewerFormatError

FORMAT_VERSION = 2

Line = dict[str, Any]


class Place(NamedTuple):
    file: str  # within the store
    key: str


class Outcome(NamedTuple):
    """What a study keeps of a run, with all that made it."""

    kept: dict[str, Any]
    settings: dict[str, Any]
    provenance: dict[str, Any]
    fault: str | None = None  # why it cannot be trusted


def read(path: Path) -> dict[str, Outcome]:
    if not path.exists():
        return {}
    return _read(path, path.stat().st_size, path.stat().st_mtime_ns)


def add(path: Path, key: str, outcome: Outcome) -> None:
    """An earlier record with that key stays until the file with this one is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".lock")):
        text = path.read_text("utf-8", "replace") if path.exists() else ""
        last = "".join(text.rpartition('{"format":')[1:]).partition("\n")[0]
        if f'"key":"{key}"' in text or not text.endswith("\n") or not _is_current(last):
            _rewrite(path, key, outcome)
            return
        with path.open("a", encoding="utf-8", newline="") as file:
            file.write(_row(json.loads(last), key, outcome) + "\n")


def _rewrite(path: Path, key: str, outcome: Outcome) -> None:
    lines = _lines(path)
    heading = next((text for line, text in reversed(lines) if "format" in line), "")
    texts = [text for line, text in lines if line.get("key") != key]
    if not _is_current(heading):
        shared = {"settings": outcome.settings, "provenance": outcome.provenance}
        texts.append(heading := _text(_sealed({"format": FORMAT_VERSION, **shared})))
    texts.append(_row(json.loads(heading), key, outcome))
    with atomic_file(path) as file:
        file.write("".join(f"{text}\n" for text in texts).encode())


def _is_current(heading: str) -> bool:
    with suppress(json.JSONDecodeError, KeyError, TypeError):
        return (line := json.loads(heading))["format"] == FORMAT_VERSION and _is_sealed(line)
    return False


def _row(heading: Line, key: str, outcome: Outcome) -> str:
    row = {
        "key": key,
        "settings": _beyond(heading["settings"], outcome.settings),
        "provenance": _beyond(heading["provenance"], outcome.provenance),
        "kept": outcome.kept,
    }
    return _text(_sealed(row, heading["checksum"]))


@lru_cache(maxsize=128)
def _read(path: Path, *version: int) -> dict[str, Outcome]:
    return dict(_records([line for line, _ in _lines(path)]))


def _records(lines: list[Line]) -> Iterator[tuple[str, Outcome]]:
    """A heading holds what the records below it share."""
    heading, is_sound = {}, False
    for line in lines:
        if "format" in line:
            heading, is_sound = line, _is_sealed(line)
        elif "key" not in line:
            continue
        elif heading["format"] == 1 and "checksum" not in line:
            yield line["key"], _from_format_1(heading, line)
        elif is_sound and _is_sealed(line, heading["checksum"]):
            both = (heading[part] | line[part] for part in ("settings", "provenance"))
            yield line["key"], Outcome(line["kept"], next(both), next(both))
        else:
            yield line["key"], Outcome({}, {}, {}, "it is damaged")


def _from_format_1(heading: Line, row: Line) -> Outcome:
    about = {name: value for name, value in heading.items() if name not in ("format", "miniature")}
    about |= row.get("origin", {}) | {"fingerprint": {"miniature": heading["miniature"]}}
    kept = {name: value for name, value in row.items() if name not in ("key", "origin")}
    fault = None if has_the_defaults_of_0_4() else "a default setting has changed"
    return Outcome(kept, {}, about, fault)


def _lines(path: Path) -> list[tuple[Line, str]]:
    """One that is cut short spoils no other."""
    lines = []
    texts = path.read_text("utf-8", "replace").splitlines() if path.exists() else []
    for text in texts:
        with suppress(json.JSONDecodeError):
            if isinstance(line := json.loads(text), dict):
                lines.append((line, text))
    if any(texts) and not (lines and isinstance(lines[0][0].get("format"), int)):
        raise SaflError(f"{path} is damaged, or no file of outcomes. Move it away to go on.")
    if (newest := max((line.get("format", 0) for line, _ in lines), default=0)) > FORMAT_VERSION:
        raise NewerFormatError(f"{path} has format {newest}. Upgrade safl.")
    return lines


def _beyond(shared: Line, own: Line) -> Line:
    return {name: value for name, value in own.items() if shared.get(name, ...) != value}


def _sealed(line: Line, above: str = "") -> Line:
    content = {name: value for name, value in line.items() if name != "checksum"}
    return content | {"checksum": hashlib.sha256((above + _text(content)).encode()).hexdigest()[:8]}


def _is_sealed(line: Line, above: str = "") -> bool:
    return line.get("checksum") == _sealed(line, above)["checksum"]


def _text(line: Line) -> str:
    return json.dumps(line, separators=(",", ":"))
