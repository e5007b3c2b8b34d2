"""Prints the seconds for an update with no training. It runs on safl 0.4.1 too."""

import json
import sys
import time

import safl

experiment = safl.Experiment(train=False, **json.loads(sys.argv[1]))
safl.run(experiment.replace(num_server_rounds=2))
times = []
for _ in range(3):
    began = time.perf_counter()
    updates = len(safl.run(experiment).updates)
    times.append((time.perf_counter() - began) / updates)
print(min(times))
