"""The settings that tell runs apart, and short labels made of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from safl.analysis.metrics import strategy_label, strategy_name
from safl.errors import SaflError, unknown
from safl.fleet.settings import FleetSettings
from safl.own_code import short_name
from safl.settings import kebab
from safl.store.record import Run

Names = Mapping[str, str] | Sequence[str] | None

_CLIENT_CODE = ("local_training", "transform")
_WITH_DIGEST = ("app", "partition", "fleet")  # stored as "label@digest"
# Runs of separate sweeps may differ in these though the settings that they follow from agree.
_OF_PROVENANCE = {
    "code": ["name", "model", *_CLIENT_CODE, *_WITH_DIGEST],
    "data_copy": ["dataset_name", "app"],
}
# What a method meets. The timeout and the size of what it sends are its own choice.
_OF_A_SCENARIO = [
    *("app", "dataset_name", "data_copy", "partition", "data_distribution", "dirichlet_alpha"),
    *("slow_only_labels", "runtime", "fleet"),
    *(n for n in FleetSettings.model_fields if n not in ("run_id", "timeout", "model_megabytes")),
]
_SYMBOLS = {"semiasync_deg": "M", "learning_rate": "lr", "server_learning_rate": "server lr"}
_LONGEST_VALUE = 24


def settings_of(runs: Iterable[Run]) -> pd.DataFrame:
    """A row for each run. Two rows are equal only if one run repeats the other."""
    settings = pd.DataFrame([_settings(run) for run in runs])
    for name, sources in _OF_PROVENANCE.items():
        keys = [source for source in sources if source in settings]
        if settings.groupby(keys, dropna=False)[name].nunique().max() < 2:
            del settings[name]
    return settings


def entries(runs: Sequence[Run], by: str | Sequence[str] | None, names: Names) -> pd.DataFrame:
    """Each `run` once, with its `seed`, and the `scenario` and `contender` that its seeds share."""
    if not runs:
        raise SaflError("There are no runs here.")
    settings = settings_of(runs).drop(columns="strategy").drop_duplicates()
    seeds = settings.pop("run_id")
    chosen = [runs[index] for index in settings.index]
    keys = _scenario_keys(settings, by)
    table = pd.DataFrame({"run": chosen, "seed": seeds}, settings.index)
    table["scenario"] = _labels(settings, keys).str.removeprefix(", ")
    table["contender"] = [strategy_name(run.experiment) for run in chosen]

    scenarios = table["scenario"]
    notable = [*_CLIENT_CODE, *_OF_A_SCENARIO]  # named even if the strategy tells them apart
    table["contender"] += _labels(settings, _differing(settings, scenarios, notable))
    for rows in table.groupby("contender").groups.values():
        alike = settings.loc[rows]
        table.loc[rows, "contender"] += _labels(alike, _differing(alike, scenarios, list(alike)))
    return table.assign(contender=_renamed(table["contender"], names))


def brief(value: Any, among: pd.Series) -> str:
    """A value of the setting `among`, as short as it can be without looking like another."""
    if value is None or value != value:
        return "none"
    text, values = _short(value, among.name), list(among.unique())
    is_ambiguous = sum(_short(each, among.name) == text for each in values) > 1
    is_long = len(text) > _LONGEST_VALUE and among.name not in (*_CLIENT_CODE, *_WITH_DIGEST)
    number = f"no. {values.index(value) + 1}"
    return number if is_long else f"{text} {number}" if is_ambiguous else text


def _short(value: Any, setting: Any) -> str:
    if setting in (*_CLIENT_CODE, "model", "name"):
        return short_name(str(value))
    if setting in _WITH_DIGEST:
        return str(value).rsplit("@", 1)[0]
    return f"{value:g}" if isinstance(value, float) else str(value)


def _scenario_keys(settings: pd.DataFrame, by: str | Sequence[str] | None) -> list[str]:
    if by is None:
        return _differing(settings, pd.Series("", settings.index), _OF_A_SCENARIO)
    keys = [key.replace("-", "_") for key in ([by] if isinstance(by, str) else by)]
    for key in keys:
        if key not in settings:
            raise unknown("setting to compare by", key, list(settings))
    return keys


def _differing(settings: pd.DataFrame, groups: pd.Series, among: Iterable[str]) -> list[str]:
    """Those settings that differ within some group."""
    keys = [key for key in dict.fromkeys(among) if key in settings]
    counts = settings[keys].groupby(groups).nunique(dropna=False)
    found = [key for key in keys if counts[key].max() > 1]
    return sorted(found, key=lambda key: key not in (*_CLIENT_CODE, "semiasync_deg"))


def _labels(settings: pd.DataFrame, keys: list[str]) -> pd.Series:
    def remark(key: str, value: Any) -> str:
        text = brief(value, settings[key])
        if key in (*_CLIENT_CODE, "strategy_options") and pd.isna(value):
            return ""
        if key == "strategy_options":
            return f", {value}"
        return f", {text}" if key in _CLIENT_CODE else f", {_SYMBOLS.get(key, kebab(key))} = {text}"

    labels = ["".join(remark(key, settings.at[row, key]) for key in keys) for row in settings.index]
    return pd.Series(labels, settings.index, dtype="str")


def _renamed(labels: pd.Series, names: Names) -> pd.Series:
    if names is None:
        return labels
    known = list(labels.unique())
    if not isinstance(names, Mapping):
        if isinstance(names, str) or len(names) != len(known):
            raise SaflError(f"names needs a name for each of {known}, or a dict for some of them.")
        names = dict(zip(known, names, strict=True))
    for label in names.keys() - set(known):
        raise unknown("contender", str(label), known)
    renamed = labels.map(lambda label: str(names.get(label, label)))
    if renamed.nunique() < len(known):
        raise SaflError("Two contenders would have one name. Give each its own.")
    return renamed


def _settings(run: Run) -> dict[str, Any]:
    experiment = run.experiment
    code = (run.provenance.get("fingerprint") or {}).get("code", {})
    settings = {key.replace("-", "_"): _hashable(v) for key, v in experiment.settings().items()}
    return settings | {
        "semiasync_deg": experiment.degree if experiment.name else float("nan"),
        "fleet_seconds": experiment.fleet_seconds,
        "strategy": strategy_label(experiment),
        "code": "/".join(text[:6] for part, text in code.items() if not part.endswith("built")),
        "data_copy": (run.provenance["data"] or {}).get("fingerprint"),
    }


def _hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return ", ".join(f"{key} = {each}" for key, each in value.items())
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
