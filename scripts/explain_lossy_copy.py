"""Tests whether JPEG compression can account for our lower accuracy on CIFAR-10.

With no exact copy to train on, this compresses ours once more, and trains the article's FedAvg on
the same seeds. It writes figures/paper/lossy_copy.md, and needs the data and about 20 minutes.
"""

import io

import numpy as np
import pandas as pd
from PIL import Image

import safl
from safl.analysis.intervals import margin
from safl.files import cache_root, resource
from safl.learning.catalog import CIFAR10
from safl.learning.data import load_data
from safl.store.store import Store
from safl.runs.sweep import stored_runs
from safl.studies.profiles import ARTICLE
from safl.studies.text import as_markdown

QUALITIES = (75, 25)  # the first is the copy's own, by its quantisation tables
RUN_IDS = (1, 2, 3)
SHIFT = 3  # on the same grid of blocks, the same quality would change almost nothing


def compressed(pixels, quality):
    file = io.BytesIO()
    shifted = np.pad(pixels, [(SHIFT, 0), (SHIFT, 0), (0, 0)], "edge")
    Image.fromarray(shifted).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file))[SHIFT:, SHIFT:]


def last_rounds(runs):
    """One round's accuracy is noisy, so this averages five."""
    return np.array([100 * run.rounds["accuracy"].tail(5).mean() for run in runs])


fedavg, data = ARTICLE.replace(name="FedAvg"), load_data(CIFAR10)
seeds = [fedavg.replace(run_id=run_id) for run_id in RUN_IDS]
ours = stored_runs(seeds, Store(resource("data/runs/paper")))
errors = {}
for quality in QUALITIES:
    train, test = (
        (np.stack([compressed(image, quality) for image in inputs]), labels)
        for inputs, labels in (data.train, data.test)
    )
    name = safl.own_data(f"cifar10-quality-{quality}", train, test)
    errors[name] = np.sqrt(np.square(test[0] - data.test.inputs.astype(np.float32)).mean())
runs = safl.sweep(fedavg, store=cache_root() / "lossy-copy", dataset_name=errors, run_id=RUN_IDS)
table = pd.DataFrame(
    {
        "quality": quality,
        "added_pixel_error": error,
        "accuracy_pct": accuracy.mean(),
        "change_points": (accuracy - last_rounds(ours)).mean(),
        "change_margin": margin(accuracy - last_rounds(ours)),
    }
    for quality, (name, error) in zip(QUALITIES, errors.items(), strict=True)
    for accuracy in [last_rounds(runs.where(dataset_name=name))]
)

resource("figures/paper/lossy_copy.md").write_text(
    f"""# What more JPEG compression costs

Written by `scripts/explain_lossy_copy.py`: FedAvg. Data: {ours.caption}.

Each row compresses that copy again, on another grid of blocks. `added_pixel_error` is the root mean
square of the change, out of 255. Accuracy is the mean of the last five rounds, which on the copy
itself is {last_rounds(ours).mean():.1f}%. The change is paired by seed, with its 95% margin.

{as_markdown(table)}""",
    encoding="utf-8",
)
