"""Reads settings as people give them: a YAML or JSON file, and key=value words."""

import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from safl.errors import SaflError
from safl.experiments.experiment import Experiment, by_field_name, overruled

MAX_FILE_BYTES = 1_000_000

_NUMBERS = {
    "int": r"[-+]?\d[\d_]*$",
    "float": r"[-+]?((\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?|\.(inf|Inf|INF))$",
}


class _Loader(yaml.SafeLoader):
    """Reads numbers as people mean them. YAML 1.1 has 010 as 8, 1:30 as 90, and 5e-1 as text."""


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in kinds if tag.rpartition(":")[2] not in _NUMBERS]
    for first, kinds in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind, _pattern in _NUMBERS.items():
    _Loader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_kind}", re.compile(_pattern), "+-.0123456789"
    )
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value.replace("_", "")))


def experiment_from(arguments: list[str]) -> Experiment:
    """From an optional file, overruled by the key=value words after it."""
    has_file = bool(arguments) and ("=" not in arguments[0] or Path(arguments[0][:255]).is_file())
    in_file = read_settings(Path(arguments[0])) if has_file else {}
    given = by_field_name(key_values(arguments[has_file:]))
    if has_file and _is_a_runs_own(Path(arguments[0])):
        return Experiment(**in_file).as_recorded().replace(**given)
    return Experiment(**overruled(in_file, given))


def _is_a_runs_own(path: Path) -> bool:
    return path.name == "config.json" and path.with_name("run.json").exists()


def key_values(arguments: list[str]) -> list[tuple[str, Any]]:
    """One argument may hold several pairs, as `flwr run --run-config` takes them."""
    pairs = []
    for argument in arguments:
        for word in _words(argument) if argument.count("=") > 1 else [argument]:
            key, equals, value = word.partition("=")
            if not (equals and key.strip() and value.strip()):
                raise SaflError(f"Expected key=value, with no spaces around the =, not {word!r}.")
            pairs.append((key.strip(), _parse(value, f"the value of {key}")))
    return pairs


def read_settings(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise SaflError(f"{path} is over {MAX_FILE_BYTES:,} bytes, so it is not a settings file.")
    content = path.read_bytes()
    settings = _parse(content, str(path))
    if not isinstance(settings, dict):
        raise SaflError(f"{path} must have a `key: value` line for each setting.")
    # YAML keeps the last of two equal keys, which would hide a mistake.
    by_field_name((key.value, None) for key, _ in yaml.compose(content, yaml.SafeLoader).value)
    return by_field_name(settings.items())


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise SaflError(f"Could not split {text!r} into settings: {error}.") from None


def _parse(text: str | bytes, what: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise SaflError(f"Could not read {what} as YAML: {' '.join(str(error).split())}") from None
