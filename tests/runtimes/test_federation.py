"""`flwr run` on a real SuperLink on loopback. Each starts in `guarded`, under the network guard."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import safl
from safl.experiments.assembly import Work
from safl.files import resource
from safl.processes import kill_descendants
from safl.runtimes.federation import Federation
from safl.runtimes.guarded import guarded
from tests.helpers import still_running, wait_until
from tests.own_code import Median, Scaffold, Small, scaffold, shift

AUTHORS = "semiasync-deg=2 fraction-slow=0.2 dataset-name='mnist-5k' num-server-rounds=2"


@contextmanager
def make(target, run_config, out):
    """Yields the running make, and then checks that all that it started has ended."""
    command = ["make", "-s", target, f"BIN={Path(sys.executable).parent}", "INSTALLED="]

    process = subprocess.Popen(
        [*command, f"RUN_CONFIG={run_config}", f"OUT={out}"],
        cwd=resource(""),
        start_new_session=True,
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.default_int_handler),
    )
    seen = set()

    def ended():
        if process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                seen.update(psutil.Process(process.pid).children(recursive=True))
        return process.poll() is not None

    try:
        yield process, ended
        wait_until(ended, seconds=400)
    finally:
        if process.poll() is None:
            kill_descendants(process.pid)
    assert len(seen) > 3
    wait_until(lambda: not still_running(seen), seconds=5)


def test_make_simulate_runs_the_authors_run_config(tmp_path):
    with make("simulate", f"{AUTHORS} num-clients=3 slow-sleep-seconds=2", tmp_path) as (
        process,
        _,
    ):
        pass
    assert process.returncode == 0
    run = safl.Run.load(tmp_path)
    assert (run.experiment.runtime, run.experiment.number_slow) == ("flwr-ray", 1)
    assert run.rounds["evaluated_clients"].tolist() == [3, 3]
    assert run.rounds["accuracy"].iloc[-1] > 0.3
    assert set(run.updates["client"]) == {0, 1, 2}
    assert np.load(tmp_path / "model.npz")["fc3.bias"].shape == (10,)


def test_make_deploy_cleans_up_after_ctrl_c_and_the_server_resumes(tmp_path):
    run_config = f"{AUTHORS} num-clients=2 train=false fast-compute-seconds=0.1"
    with make("deploy", run_config, tmp_path) as (process, ended):
        wait_until(lambda: ended() or len(rounds_in(tmp_path)) == 1)
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode != 0
    first = rounds_in(tmp_path)

    with make("deploy", run_config, tmp_path) as (process, _):
        pass
    assert process.returncode == 0
    run = safl.Run.load(tmp_path)
    assert (run.stop_reason, run.rounds["updates"].tolist()) == ("completed", [2, 2])
    assert run.rounds["time"][0] == first["time"][0]


def rounds_in(folder):
    return pd.read_csv(folder / "rounds.csv") if (folder / "rounds.csv").exists() else []


def churn(out, send):
    """Clients 0 and 1 start. After round 1, client 2 joins; after round 2, client 1 is killed."""
    experiment = safl.Experiment(
        train=False,
        num_clients=3,
        semiasync_deg=2,
        min_available_nodes=2,
        num_server_rounds=5,
        fast_compute_seconds=0.1,
        timeout=15,
    )
    federation = Federation(3)
    nodes = [federation.start_supernode(client) for client in (0, 1)]

    def meddle():
        if len(rounds_in(out)) >= 1 and len(nodes) == 2:
            nodes.append(federation.start_supernode(2))
        if len(rounds_in(out)) >= 2 and nodes[1].poll() is None:
            kill_descendants(nodes[1].pid)
            nodes[1].kill()

    federation.run(Work(experiment), out, meddle)
    # The folder now holds a finished run, so the same ServerApp fails, and that must show.
    federation.run(Work(experiment), out, lambda: None)


def test_a_supernode_dies_another_joins_and_a_failed_app_is_reported(tmp_path):
    failure = pytest.raises(safl.SaflError, match=r"(?s)flwr run failed.*already has")
    with failure, guarded(partial(churn, tmp_path)) as reports:
        list(reports)
    run = safl.Run.load(tmp_path)
    tasks = dict(list(run.updates.groupby("client")))
    assert (run.stop_reason, len(run.rounds)) == ("completed", 5)
    assert set(tasks[0]["outcome"]) == {"aggregated"}
    assert tasks[1]["outcome"].iloc[0] == "aggregated"
    assert tasks[1]["outcome"].iloc[-1] in ("timeout", "node_left", "rejected")
    assert tasks[2]["sent_round"].min() > 1
    assert "aggregated" in set(tasks[2]["outcome"])


def test_other_strategies_and_a_users_code_run_on_supernodes():
    base = safl.Experiment(
        runtime="supernodes",
        dataset_name="mnist-5k",
        num_clients=2,
        num_server_rounds=1,
        local_steps=2,
        fraction_evaluate=0,
        fast_compute_seconds=2.5,  # for an epoch, of which two steps are a 25th
    )
    own = base.replace(name=Median, model=Small, strategy_options={"scale": 0.5}, semiasync_deg=2)
    client = {"local_training": scaffold, "transform": shift, "partition": np.arange(4000) % 2}
    loop = base.replace(**client, name=Scaffold, model="logistic", semiasync_deg=2)
    loop = loop.replace(num_server_rounds=2)  # the second has state, and the server's arrays
    fedcs = base.replace(name="FedCS", number_slow=1, slow_sleep_seconds=2500, timeout=60)  # 100 s
    auto = fedcs.replace(name="AutoSaSync", model="logistic", learning_rate=0.003)
    own, fedcs, auto, real = safl.sweep([own, fedcs, auto, loop], store=None)
    virtual = safl.run(loop.replace(runtime="virtual"))
    assert real.rounds["loss"].tolist() == pytest.approx(virtual.rounds["loss"].tolist(), 1e-4)
    assert auto.updates["outcome"].tolist() == ["unfinished", "aggregated"]
    assert auto.rounds["accuracy"].item() > 0.15
    assert own.rounds["updates"].tolist() == [2]
    assert own.rounds["loss"].item() < 3
    assert fedcs.updates[["client", "outcome"]].to_numpy().tolist() == [[1, "aggregated"]]
