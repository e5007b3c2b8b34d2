"""Writes docs/settings.md, and the Flower app's keys in pyproject.toml, from the settings."""

import json
import re

from safl.experiments.experiment import Experiment
from safl.files import resource
from safl.fleet.settings import FleetSettings, Population
from safl.learning.settings import DataSettings, TrainingSettings
from safl.settings import kebab
from safl.strategies.settings import StrategySettings

INTRODUCTION = """\
# Settings

A setting has the same name everywhere, with hyphens in files and commands (`num-clients`) and with
underscores in `safl.Experiment(num_clients=10)`. A misspelt one is refused with the nearest name.
`experiment.replace(...)` makes a changed copy. `scripts/write_settings.py` writes this page.

A setting that a new run cannot use is refused with the reason, such as `memory` under FedBuff or
`dirichlet-alpha` on an IID split. In a sweep it is enough that some run uses it, and a stored run
can always be repeated. A switch that you set yourself, such as `train=false` or `number-slow=0`,
may leave other settings idle. FedAvg accepts `semiasync-deg`, which the authors' command lines give
it, but always waits for all.
"""
GROUPS = {
    "Clients": Population,
    "Data": DataSettings,
    "Training": TrainingSettings,
    "Strategy": StrategySettings,
    "Fleet": FleetSettings,
    "Run": Experiment,
}


def row(name):
    field = Experiment.model_fields[name]
    default = "" if field.default_factory or field.default is None else json.dumps(field.default)
    return f"| `{kebab(name)}` | {default.strip(chr(34))} | {field.description} |\n"


def page():
    heading = "\n## {}\n\n| Setting | Default | Meaning |\n|---|---|---|\n"
    tables = (heading.format(t) + "".join(map(row, g.own_fields())) for t, g in GROUPS.items())
    return INTRODUCTION + "".join(tables)


def pyproject():
    keys = "".join(f'{kebab(name)} = ""\n' for name in Experiment.model_fields if name != "runtime")
    text = resource("pyproject.toml").read_text(encoding="utf-8")
    return re.sub(r'(?<=checked = false\n)([\w-]+ = ""\n)+', keys, text)


if __name__ == "__main__":
    for name, text in {"docs/settings.md": page(), "pyproject.toml": pyproject()}.items():
        resource(name).write_text(text, encoding="utf-8")
