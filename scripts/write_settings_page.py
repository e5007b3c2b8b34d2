"""Writes docs/settings.md from the definition of Experiment."""

import json

from safl.experiments.experiment import Experiment, kebab
from safl.files import resource

INTRODUCTION = """\
# Settings

One vocabulary: kebab-case in files and commands, and snake_case in `safl.Experiment(...)`. An
unknown key is an error that names the nearest one. `experiment.replace(...)` makes a changed copy.
`scripts/write_settings_page.py` writes this page.

A setting that a new run cannot use is refused with the reason, such as `memory` under FedBuff or
`dirichlet-alpha` on an IID split. In a sweep it is enough that some run uses it, and a stored run
can always be repeated. A switch that you set yourself, such as `train=false` or `number-slow=0`,
may leave other settings idle. FedAvg accepts `semiasync-deg`, which the authors' command lines give
it, but always waits for all.

| Setting | Default | Meaning |
|---|---|---|
"""


def page():
    rows = []
    for name, field in Experiment.model_fields.items():
        default = (
            "" if field.default_factory or field.default is None else json.dumps(field.default)
        )
        rows.append(f"| `{kebab(name)}` | {default.strip(chr(34))} | {field.description} |\n")
    return INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    resource("docs/settings.md").write_text(page(), encoding="utf-8")
