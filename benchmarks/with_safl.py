"""One run of safl in a fresh process. The argument is JSON: settings, and perhaps `workers`."""

import json
import resource
import sys
import time

import torch

import safl
from safl.learning import training  # noqa: F401  The peers too have torch loaded beforehand.
from safl.runs.runner import run

settings = json.loads(sys.argv[1])
workers = settings.pop("workers", None)
experiment = safl.Experiment.from_settings(settings)
if experiment.local_training:  # as for the peers: the first use of torch.optim loads a compiler
    torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
began, round_ends = time.perf_counter(), []
result = run(experiment, workers=workers, on_round=lambda _: round_ends.append(time.perf_counter()))
seconds, half = time.perf_counter() - began, len(round_ends) // 2
later_updates = result.rounds["updates"].iloc[half:-1].sum()
found = {
    "seconds": seconds,
    "examples": result.updates["examples"].sum() * experiment.local_epochs,
    "accuracy": result.rounds["accuracy"].iloc[-1],
    # Without start-up, and without a last round that waits for all.
    "seconds_per_update": (round_ends[-2] - round_ends[half - 1]) / later_updates
    if later_updates
    else None,
    "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    * (1 if sys.platform == "darwin" else 1024),
    "tasks": len(result.updates),
}
print(json.dumps(found))
