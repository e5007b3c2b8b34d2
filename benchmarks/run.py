"""make bench [ARGS="fedavg memory"]: prints the rows of the tables in docs/performance.md."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from timeit import repeat

import numpy as np
from joblib import cpu_count

import safl
from benchmarks import large_model, server_cpu, stock_flower
from benchmarks.contenders import ours, pace, peer, untrained_update
from paper import safa
from safl.errors import unknown
from safl.experiments.cost import model_bytes
from safl.learning.catalog import CIFAR10
from safl.learning.data import load_data
from safl.runtimes.guarded import guarded

CIFAR = safl.Experiment(name="FedAvg", num_clients=10, fraction_evaluate=0)
PREPRINT = safl.Experiment(
    num_clients=10,
    run_id=0,
    polling_interval=3,
    fast_compute_seconds=1.4,
    slow_compute_seconds=0.8,
    startup_seconds=9,
    evaluation_seconds=0.52,
)
ONE_BATCH = CIFAR.replace(
    name="FedSaSync",
    local_steps=1,
    batch_size=4,
    client_rate_std=0.5,
    polling_interval=0,
    evaluate_every=10**6,
)


def row(work, beside, ratio, detail):
    print(f"| {work} | {beside} | {ratio} | {detail} |", flush=True)


def against(work, experiment, trial, *names):
    def about(found):
        rate = f"{found['examples'] / found['seconds']:,.0f} examples/s"
        return f"{found['seconds']:.1f} s, {rate}, accuracy {found['accuracy']:.3f}"

    mine = ours(experiment)
    for name in names:
        theirs = peer(name, experiment, trial)
        beside = f"{name}, {theirs['pool']} × {theirs['threads']} threads"
        row(
            work,
            beside,
            f"{pace(theirs) / pace(mine):.2f}×",
            f"{about(mine)}; against {about(theirs)}",
        )


def fedavg():
    experiment, trial = (CIFAR.replace(num_server_rounds=rounds) for rounds in (20, 1))
    against("CIFAR-10, 10 clients, 20 rounds", experiment, trial, "pfl-research", "FLGo")


def fedbuff():
    base = CIFAR.replace(name="FedBuff", num_clients=100, semiasync_deg=10, evaluate_every=20)
    experiment = base.replace(num_server_rounds=200)
    trial = base.replace(num_server_rounds=1, evaluate_every=1)
    against("FedBuff, 100 clients, 200 steps", experiment, trial, "FLGo", "APPFL")


def linear():
    base = safa.protocol(safa.task(3), "FedAvg", 1)
    experiment, trial = (base.replace(num_server_rounds=n, timeout=1e9) for n in (30, 2))
    against("SAFA's Task 3, 500 clients, 30 rounds", experiment, trial, "a plain loop")


def preprint(rounds=2, our_rounds=10):
    strategies = [
        *safl.combinations(PREPRINT, semiasync_deg=[7, 8, 9, 10]),
        PREPRINT.replace(name="FedAvg"),
    ]
    experiments = safl.combinations(strategies, number_slow=[0, 1, 2])
    runs = [(None if e.name == "FedAvg" else e.degree, e.number_slow) for e in experiments]
    with guarded(partial(stock_flower.time_rounds, _cifar_file(), runs, rounds)) as reports:
        theirs = sum(each.num_server_rounds * next(reports) for each in experiments)
    load_data(CIFAR10)
    began = time.perf_counter()
    safl.sweep([each.replace(num_server_rounds=our_rounds) for each in experiments], store=None)
    mine = (time.perf_counter() - began) * experiments[0].num_server_rounds / our_rounds
    detail = f"{mine:.0f} s against {theirs:.0f} s, from {our_rounds} and {rounds} rounds of each"
    row("The preprint's 15 CIFAR-10 runs", "stock Flower", f"{theirs / mine:.1f}×", detail)


def _cifar_file():
    if root := os.environ.get("SAFL_DATA_DIR"):
        return str(Path(root, CIFAR10, "train.parquet").resolve())
    from huggingface_hub import hf_hub_download

    return hf_hub_download(CIFAR10, "plain_text/train-00000-of-00001.parquet", repo_type="dataset")


def scaling():
    for name in ("FedSaSync", "FedBuff"):
        for train, kind in {False: "no training", True: "one batch of the CNN"}.items():
            base = ONE_BATCH.replace(name=name, train=train, num_clients=100, semiasync_deg=50)
            # It stops in time, or its last round would train 10,000 clients.
            few, many = (
                ours(
                    base.replace(num_clients=n, num_server_rounds=10**6, max_seconds=60 / n),
                    workers=1,
                )["seconds_per_update"]
                for n in (100, 10_000)
            )
            detail = f"{1e6 * many:.0f} µs against {1e6 * few:.0f} µs"
            row(
                f"An update at 10,000 clients: {name}, {kind}",
                "100 clients",
                f"{many / few:.2f}×",
                detail,
            )


def memory():
    def megabytes(found):
        return found["peak_bytes"] / 1e6

    base = ONE_BATCH.replace(name="FedBuff", num_clients=100, semiasync_deg=10)
    short, long = (ours(base.replace(num_server_rounds=n), workers=1) for n in (200, 2000))
    growth = (long["peak_bytes"] - short["peak_bytes"]) / (long["tasks"] - short["tasks"])
    detail = (
        f"{megabytes(long):.0f} MB against {megabytes(short):.0f} MB: {growth:.0f} bytes a task"
    )
    row(
        "Memory at 2,000 rounds", "200 rounds", f"{megabytes(long) / megabytes(short):.2f}×", detail
    )
    # Enough steps to touch all of the data, whose pages count as memory.
    floor = megabytes(
        ours(base.replace(num_clients=10, batch_size=32, num_server_rounds=300), workers=1)
    )
    for name, degree, rounds in [("FedAvg", 1, 1), ("FedBuff", 100, 300)]:
        settings = {"name": name, "semiasync_deg": degree, "num_server_rounds": rounds}
        large = base.replace(num_clients=10_000, polling_interval=0.05, **settings)
        more, models = megabytes(ours(large, workers=1)) - floor, 10_000 * model_bytes(large) / 1e6
        detail = (
            f"{more:.0f} MB more than the {floor:.0f} MB of 10 clients; against {models:.0f} MB"
        )
        row(
            f"Memory at 10,000 clients: {name}, M = {large.degree}",
            "a model each",
            f"{more / models:.3f}×",
            detail,
        )


def server():
    with guarded(partial(server_cpu.compare, 20)) as reports:
        plain = next(reports)
        for interval, mine in zip(server_cpu.OUR_INTERVALS, reports, strict=False):
            detail = "; ".join(
                f"{part} {1e3 * mine[part]:.2f} ms against {1e3 * plain[part]:.2f}"
                for part in ("cpu", *server_cpu.PARTS, "delay")
            )
            work = f"Server CPU for an update on Ray, `polling-interval={interval}`"
            row(work, "a plain 0.05 s loop", f"{mine['cpu'] / plain['cpu']:.2f}×", detail)


def large():
    """In turns, as the first to ask the system for fresh memory pays more for it."""
    names = list(large_model.STRATEGIES)
    turns = [[_seconds("large_model", name) for name in names] for _ in range(2)]
    (beside, theirs), *others = zip(names, np.min(turns, axis=0), strict=True)
    for name, mine in others:
        work = f"Server CPU for a round of 100 million weights: {name}"
        row(work, beside, f"{mine / theirs:.2f}×", f"{mine:.2f} s against {theirs:.2f} s")


def _seconds(module, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
    return float(subprocess.check_output(command).split()[-1])


def untrained():
    racing = {"num_clients": 100, "client_rate_std": 0.5, "polling_interval": 0}
    cases = {
        "FedSaSync, 20 clients": {"number_slow": 4, "semiasync_deg": 16, "num_server_rounds": 1000},
        "FedBuff, 100 clients": racing
        | {"name": "FedBuff", "semiasync_deg": 10, "num_server_rounds": 2000},
    }
    for work, settings in cases.items():
        mine, theirs = (untrained_update(settings, in_0_4_1) for in_0_4_1 in (False, True))
        detail = f"{1e6 * mine:.0f} µs against {1e6 * theirs:.0f} µs"
        row(f"An update with no training: {work}", "safl 0.4.1", f"{theirs / mine:.2f}×", detail)


def step():
    """One core's training, beside the rate at which it multiplies large matrices."""
    import torch

    from safl.learning.training import Learner, Lesson, initial_arrays
    from safl.virtual.execution import isolated

    learner, rng, matrix = (
        Learner(CIFAR, load_data(CIFAR10)),
        np.random.default_rng(0),
        torch.rand(768, 768),
    )
    lesson = Lesson(initial_arrays(CIFAR), np.arange(3200), rng, CIFAR.learning_rate)
    with isolated():
        seconds = min(repeat(lambda: learner.train([lesson]), number=1, repeat=9)) / 100
        peak = 2 * 768**3 / min(repeat(lambda: matrix @ matrix, number=1, repeat=30))
    # The forward pass and the dense layers' gradients are 1.54 million operations an example, and
    # the convolutions' gradients at most 0.42 million, since pooling keeps a quarter.
    least = 32 * 1.96e6 / peak
    detail = f"{1e3 * seconds:.2f} ms against {1e3 * least:.2f} ms at {peak / 1e9:.0f} GFLOP/s"
    row(
        "A step of the papers' CNN on one core",
        "its arithmetic alone",
        f"{least / seconds:.0%}",
        detail,
    )


def seams():
    images, labels = load_data(CIFAR10).train
    tokens = np.random.default_rng(0).integers(64, size=(50_000, 21))
    for size, rows, rounds in [("5,000 rows", 5000, 10), ("50,000 rows", 50_000, 3)]:
        pictures, text = (
            safl.own_data(name, (x[:rows], y[:rows]), (x[-1000:], y[-1000:]))
            for name, x, y in [
                ("pictures", images, labels),
                ("text", tokens[:, :-1], tokens[:, 1:]),
            ]
        )
        cases = {
            "`local_training`": {"local_training": "models:clipped_adam"},
            "`transform`": {"transform": "models:shift_and_flip"},
            "`partition` and `fleet`": {"partition": np.arange(rows) % 10, "fleet": "phones"},
            "Targets by token": {"dataset_name": text, "model": "models:NextToken"},
        }
        for work, settings in cases.items():
            base = CIFAR.replace(**{"dataset_name": pictures} | settings)
            experiment, trial = (base.replace(num_server_rounds=n) for n in (rounds, 1))
            against(f"{work}, {size}, {rounds} rounds", experiment, trial, "a plain loop")
    for rounds, epochs in [(20, 1), (20, 20)]:
        mine = _seconds("flower_app", "safl", 1, rounds, epochs)
        theirs = min(_seconds("flower_app", "plain", n, rounds, epochs) for n in {1, cpu_count()})
        work = f"`app`, the PyTorch example, {rounds} rounds of {epochs} epochs"
        row(work, "a plain loop", f"{theirs / mine:.2f}×", f"{mine:.1f} s against {theirs:.1f} s")


def untuned():
    images, labels = load_data(CIFAR10).train
    few = safl.own_data(
        "cifar10-1k", (images[:1000], labels[:1000]), (images[-200:], labels[-200:])
    )
    cases = {
        "Dirichlet shards at α = 0.1": {"data_distribution": "dirichlet", "dirichlet_alpha": 0.1},
        "A CNN of 32 and 64 channels, with padding": {"model": "models:wide_cnn"},
        "An MLP": {"model": "models:mlp"},
        "An LSTM": {"model": "models:LSTM"},
        "3 clients": {"num_clients": 3},
        "1,000 clients": {"num_clients": 1000},
        "ResNet-18 on 1,000 images, 4 clients": {
            "dataset_name": few,
            "model": "resnet18",
            "num_clients": 4,
        },
    }
    for work, settings in cases.items():
        experiment, trial = (CIFAR.replace(num_server_rounds=n, **settings) for n in (6, 1))
        against(f"{work}, 6 rounds", experiment, trial, "a plain loop")


def waits():
    def timed(what, *command):
        began = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        print(f"| {what} | {time.perf_counter() - began:.1f} s |", flush=True)

    python, command = (sys.executable, "-c"), Path(sys.executable).with_name("safl")
    timed("`import safl`", *python, "import safl")
    timed("`safl.FedSaSync`, with Flower", *python, "import safl; safl.FedSaSync")
    with tempfile.TemporaryDirectory() as folder:
        for data in ("mnist-5k", "cifar10"):
            words = [f"dataset-name={data}", "num-server-rounds=1", "--out", Path(folder, data)]
            timed(f"`safl run` of one round, {data}", command, "run", *words)
        base = "safl.Experiment(dataset_name='mnist-5k', num_server_rounds=5)"
        code = f"import safl; safl.sweep({base}, run_id=range(8), store={folder!r})"
        timed("A sweep of 8 runs of 5 rounds, mnist-5k", *python, code)
        timed("The same again, from its store", *python, code)


BENCHMARKS = {
    each.__name__: each
    for each in (
        *(memory, fedavg, fedbuff, preprint, linear, untuned, seams),
        *(step, untrained, scaling, server, large, waits),
    )
}

if __name__ == "__main__":
    for name in set(sys.argv[1:]) - BENCHMARKS.keys():
        sys.exit(str(unknown("benchmark", name, BENCHMARKS)))
    print(f"{cpu_count()} cores\n\n| Work | Beside | Ratio | Ours, and theirs |\n|---|---|---|---|")
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
