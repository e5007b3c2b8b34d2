"""The papers' experiment grids, at paper scale and thinned for the quick profile."""

from dataclasses import replace
from typing import Any

from safl.experiment import Experiment
from safl.learning.catalog import CIFAR10, MNIST, MNIST_5K
from safl.studies.designs import Design, Repeated, Variants
from safl.studies.leaderboard import outcomes as leaderboard_outcomes
from safl.studies.leaderboard.design import HEADLINE, OURS, Contest
from safl.studies.outcomes import Recipe
from safl.studies.safa import outcomes as safa_outcomes
from safl.studies.safa.design import SILENT, SafaDesign

BOTH_SPLITS = ("iid", "dirichlet")

# The authors' machine. docs/fleet.md says which of their rows these times were fitted to.
PREPRINT = Experiment(
    num_clients=10,
    run_id=0,
    polling_interval=3.0,
    fast_compute_seconds=1.4,
    slow_compute_seconds=0.8,
    startup_seconds=9.0,
    evaluation_seconds=0.52,
)
ARTICLE = Experiment(startup_seconds=20.0, evaluation_seconds=0.45)
SCALE = ARTICLE.replace(num_clients=100, num_server_rounds=40, local_epochs=3, fraction_evaluate=0)
# AFL-Sim's defaults, with its example's model. Each reply is seen at once.
AFL_SIM = Experiment(
    name="AFL-Sim",
    dataset_name=MNIST,
    model="logistic",
    num_clients=10,
    semiasync_deg=3,
    data_distribution="dirichlet",
    client_rate_std=1,
    local_steps=100,
    learning_rate=0.1,
    scale_by_shard=True,
    momentum=0,
    held_out_share=0,
    fraction_evaluate=0,
    polling_interval=0,
    num_server_rounds=1_000_000,
    max_seconds=40,
    evaluate_every=3,
)


def _paper() -> dict[str, Any]:
    article = Design(ARTICLE, (8, 10, 12, 14, 16, 18, 20), (0, 0.1, 0.2, 0.3, 0.4, 0.5))
    core = Repeated(3, CIFAR10, degrees=(8, 16, 20), slow_fractions=(0, 0.2))
    trained = replace(article, datasets=(CIFAR10, MNIST), repeated=core)
    scale = Design(SCALE, (65, 75, 80, 85, 95), (0.2,), splits=BOTH_SPLITS, with_fedavg=False)
    schedule = replace(article, base=ARTICLE.replace(train=False), seeds=5)
    arrivals = AFL_SIM.replace(train=False, max_seconds=20)
    following = Experiment(
        name=OURS,
        train=False,
        drifting_slow=12,
        drift_seconds=30,
        max_seconds=240,
        num_server_rounds=1_000_000,
    )
    rate_stds = {"client_rate_std": (1, 0.01)}
    memories = {"memory": ("disabled", "gradients", "models")}
    headline_cells: Any = {"crash_probs": (0.1, 0.5, 0.7), "fractions": (0.1, 0.3)}
    return {
        "preprint": Design(PREPRINT, (7, 8, 9, 10), (0, 0.1, 0.2), (CIFAR10, MNIST), seeds=3),
        "polling": Variants(
            PREPRINT.replace(train=False, number_slow=2),
            {"polling_interval": (0.05, 0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 6), "semiasync_deg": (8, 10)},
            seeds=5,
        ),
        "article": trained,
        "fedprox": Design(
            ARTICLE.replace(num_server_rounds=25),
            degrees=(14, 16, 18, 20),
            slow_fractions=(0.2,),
            mus=(0, 0.1, 0.2),
            with_fedavg=False,
        ),
        "schedule": schedule,
        # Ray's start-up is over before the clock starts.
        "overhead": replace(
            article, base=ARTICLE.replace(train=False, startup_seconds=0), runtimes=("ray",)
        ),
        # A task must outlast the start of its process, which on shared cores can take 2 s.
        "fidelity": Design(
            Experiment(train=False, num_clients=3, num_server_rounds=50, fast_compute_seconds=3),
            degrees=(1, 2, 3),
            slow_fractions=(1 / 3,),
            runtimes=("ray", "supernodes"),
            with_fedavg=False,
        ),
        "non_iid": replace(trained, splits=BOTH_SPLITS),
        "non_iid_schedule": replace(schedule, splits=BOTH_SPLITS, slow_fractions=(0, 0.2, 0.4)),
        "scale": scale,
        "scale_schedule": replace(
            scale, base=SCALE.replace(train=False), seeds=5, with_fedavg=True
        ),
        "arrivals": Variants(arrivals, rate_stds),
        "samples": Variants(
            arrivals.replace(synchronous=True, semiasync_deg=4, max_seconds=200), {}
        ),
        "arrival_laws": Variants(arrivals.replace(max_seconds=300), rate_stds, seeds=5),
        "heterogeneity": Variants(
            AFL_SIM, {"dirichlet_alpha": (0.1, 10), **rate_stds, **memories}, 3
        ),
        "leaderboard": Contest(),
        "headline": HEADLINE,
        "following": Variants(following, {}),
        "safa_timing": SafaDesign({1: 20, 2: 5, 3: 5}),
        "safa_silent": SafaDesign(
            {1: 20, 2: 5, 3: 5},
            protocols=("SAFA", "FedAvg", "FedCS"),
            accountings=[SILENT],
            **headline_cells,
        ),
        "safa_training": SafaDesign(
            {1: 2, 2: 1, 3: 1}, train=True, only={2: [(0.3, 0.3), (0.7, 0.3)]}
        ),
        "safa_lag": SafaDesign(
            {1: 1}, (0.3, 0.7), (0.1, 0.5, 1.0), range(1, 11), ["SAFA"], train=True
        ),
    }


def _quick() -> dict[str, Any]:
    paper = _paper()

    def thinned(name: str, settings: dict[str, Any], **axes: Any) -> Design:
        # The paper's rate of 0.05 is unstable on shards this small.
        base = paper[name].base.replace(learning_rate=0.03, **settings)
        small: dict[str, Any] = {"datasets": (MNIST_5K,), "seeds": 2, "targets": (0.5,)}
        return replace(paper[name], base=base, repeated=None, **small | axes)

    rounds = {"num_server_rounds": 16}
    headline_cells = {
        name: getattr(paper["safa_silent"], name) for name in ("crash_probs", "fractions")
    }
    brisk_fleet = paper["overhead"].base.replace(
        num_clients=6,
        num_server_rounds=4,
        fast_compute_seconds=1.24 / 5,
        slow_compute_seconds=0.56 / 5,
        slow_sleep_seconds=5 / 5,
        evaluation_seconds=0.45 / 5,
    )
    return {
        "preprint": thinned("preprint", {"num_server_rounds": 12}),
        "polling": paper["polling"].adjusted(seeds=2, polling_interval=(0.05, 3, 6)),
        "article": thinned("article", rounds, degrees=(8, 16, 18, 20), slow_fractions=(0, 0.2)),
        "fedprox": thinned("fedprox", rounds, degrees=(16,), mus=(0, 0.2)),
        "schedule": replace(
            paper["schedule"], degrees=(8, 12, 16, 18), slow_fractions=(0, 0.2), seeds=2
        ),
        "overhead": Design(
            brisk_fleet, degrees=(2, 4), slow_fractions=(0, 1 / 3), runtimes=("ray",)
        ),
        "fidelity": replace(
            paper["fidelity"],
            base=paper["fidelity"].base.replace(
                num_server_rounds=3, fast_compute_seconds=2, slow_sleep_seconds=3
            ),
            degrees=(2, 3),
            slow_fractions=(1 / 3,),
        ),
        "non_iid": thinned("non_iid", rounds, degrees=(8, 16), slow_fractions=(0.2,)),
        "non_iid_schedule": replace(
            paper["non_iid_schedule"], degrees=(8, 12, 16), slow_fractions=(0.2,), seeds=2
        ),
        "scale": thinned(
            "scale", {"num_server_rounds": 6, "local_epochs": 1, "batch_size": 4}, degrees=(80, 95)
        ),
        "scale_schedule": replace(paper["scale_schedule"], splits=("iid",), seeds=1),
        **{name: paper[name] for name in ("arrivals", "samples", "following")},
        "leaderboard": Contest(target=0.8, seconds=15, scenarios=("two speeds",), seeds=2).only(
            OURS, "FedSaSync, M = 16", "FedAvgM", "Levelled, M = 16"
        ),
        "headline": replace(HEADLINE, scenarios=()),
        "arrival_laws": paper["arrival_laws"].adjusted(seeds=2, settings={"max_seconds": 100}),
        "heterogeneity": paper["heterogeneity"].adjusted(
            seeds=2,
            settings={"dataset_name": MNIST_5K, "local_steps": 20, "max_seconds": 4},
        ),
        "safa_timing": replace(
            paper["safa_timing"], seeds_by_task={1: 2, 2: 1, 3: 1}, **headline_cells
        ),
        "safa_silent": replace(
            paper["safa_silent"], seeds_by_task={1: 2, 2: 1}, crash_probs=[0.5], fractions=[0.1]
        ),
        "safa_training": SafaDesign({1: 1}, (0.3, 0.7), [0.3], train=True),
        "safa_lag": replace(paper["safa_lag"], fractions=[0.5], lag_tolerances=(1, 5, 10)),
    }


def recipe_for(design: Any) -> Recipe | None:
    """For a design that keeps only each run's metrics."""
    return {SafaDesign: safa_outcomes.RECIPE, Contest: leaderboard_outcomes.RECIPE}.get(
        type(design)
    )


PROFILES = {"quick": _quick, "paper": _paper}
