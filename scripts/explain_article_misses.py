"""Sets our times to 50% beside two things in which our runs differ from the article's.

It reads the stored runs, and writes figures/paper/article_misses.md.
"""

from safl.files import resource
from safl.learning.catalog import CIFAR10
from safl.store.store import Store
from safl.runs.sweep import stored_runs
from safl.studies.profiles import PROFILES
from safl.studies.tables import article_summary, article_time, with_published
from safl.studies.text import as_markdown

wanted = [
    each
    for each in PROFILES["paper"]()["article"].experiments()
    if each.dataset_name == CIFAR10
    and each.name != "FedAvg"
    and each.degree <= each.num_clients - each.number_slow
]
runs = stored_runs(wanted, Store(resource("data/runs/paper")))
rates = [run.rounds["updates"].sum() / run.rounds["wait_seconds"].sum() for run in runs]
summary = article_summary(runs, [0.48, 0.5]).assign(replies_per_second=rates)
means, to_50 = with_published(summary, "article"), article_time(0.5)
table = means[["number_slow", "strategy", "seeds", article_time(0.48), to_50]].assign(
    time_ratio=means[to_50] / means[f"published_{to_50}"],
    rate_ratio=means["replies_per_second"] / means["published_replies_per_second"],
    accuracy_gap=100 * (means["final_accuracy"] - means["published_final_accuracy"]),
)
correlation = table[["time_ratio", "rate_ratio"]].corr("spearman").iloc[0, 1]

resource("figures/paper/article_misses.md").write_text(
    f"""# Why our time to 50% is not flat

Written by `scripts/explain_article_misses.py`. Data: {runs.caption}.

`time_ratio` is our time to 50% over the published one, and `rate_ratio` the same for replies per
second of waiting. Their rank correlation is {correlation:.2f}. `accuracy_gap` is our final accuracy
less theirs, in points.

{as_markdown(table)}""",
    encoding="utf-8",
)
