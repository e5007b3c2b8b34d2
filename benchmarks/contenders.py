"""Runs safl or a peer on an experiment, each in a fresh process."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from joblib import cpu_count

from safl.learning.data import load_data
from safl.learning.splits import shards
from safl.privacy import guarded_environment

HERE = Path(__file__).parent
PEERS_PYTHON = HERE.parent / ".venv-peers" / "bin" / "python"
SCRIPTS = {
    "pfl-research": "with_pfl.py",
    "FLGo": "with_flgo.py",
    "APPFL": "with_appfl.py",
    "a plain loop": "plain_loop.py",
}


def ours(experiment, **more):
    if experiment.train:
        load_data(experiment.dataset_name)  # decoded once, as the peers' data is
    return _last_line(
        [sys.executable, HERE / "with_safl.py", json.dumps(experiment.settings() | more)]
    )


def peer(name, experiment, trial):
    """With the use of threads that is fastest on the shorter `trial`."""
    cores = cpu_count()
    ways = [{"threads": count, "pool": 1} for count in sorted({1, max(cores // 2, 1), cores})]
    if name == "FLGo":  # it can also train a client on each thread
        ways.append({"threads": 1, "pool": cores})
    best = min(ways, key=lambda way: pace(_run_peer(name, trial, way)))
    return _run_peer(name, experiment, best) | best


def untrained_update(settings, in_0_4_1=False):
    paths = {"PYTHONPATH": str(PEERS_PYTHON.parents[1] / "safl-0.4.1")} if in_0_4_1 else {}
    command = [sys.executable, HERE / "untrained.py", json.dumps(settings)]
    return _last_line(command, env=os.environ | paths)


def pace(found):
    """Seconds for each example. FLGo and APPFL also train the tasks that are open at the end."""
    return found["seconds"] / found["examples"]


def _run_peer(name, experiment, way):
    data = load_data(experiment.dataset_name)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "shards.npz"), *(shard.train for shard in shards(experiment, data)))
        same = ("name", "batch_size", "learning_rate", "momentum", "shuffle", "evaluate_every")
        job = {key: getattr(experiment, key) for key in same} | {
            "data": str(data.folder),
            "shards": "shards.npz",
            "model": experiment.model or experiment.dataset.model,
            "clients": experiment.num_clients,
            "buffer": experiment.degree,
            "rounds": experiment.num_server_rounds,
            "epochs": experiment.local_epochs,
            "local_training": experiment.local_training,
            "transform": experiment.transform,
            **way,
        }
        # Some peers bring Ray and Weights & Biases along. Neither is used, nor may call out.
        environment = guarded_environment(Path(folder)) | {"WANDB_MODE": "disabled"}
        command = [PEERS_PYTHON, HERE / "peers" / SCRIPTS[name], json.dumps(job)]
        return _last_line(command, cwd=folder, env=environment)


def _last_line(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{command[1]} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])
