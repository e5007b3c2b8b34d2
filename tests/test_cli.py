import json

import numpy as np
import pytest

import safl
from safl.cli import main
from safl.experiments.settings_input import experiment_from

EXPECTED = safl.Experiment(semiasync_deg=8, fraction_slow=0.2, dataset_name="ylecun/mnist")
CLEAN = "semiasync-deg: 8\nfraction-slow: 0.2\ndataset-name: ylecun/mnist\n"


@pytest.mark.parametrize(
    "words",
    [
        ["semiasync-deg=8 fraction-slow=0.2 dataset-name='ylecun/mnist'"],
        ["semiasync_deg=8", "Fraction-Slow=2e-1", 'dataset-name="ylecun/mnist"', "name=fedsasync"],
    ],
)
def test_settings_as_typed(words):
    assert experiment_from(words) == EXPECTED


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("# My run\n---\n" + CLEAN.upper().replace("-", "_")).encode(),
        json.dumps(EXPECTED.settings()).encode(),
    ],
)
def test_settings_files_as_saved(content, tmp_path):
    (tmp_path / "run.yaml").write_bytes(content)
    assert experiment_from([str(tmp_path / "run.yaml")]) == EXPECTED
    assert experiment_from([str(tmp_path / "run.yaml"), "number-slow=1"]).number_slow == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("run-id: 1\nrun-id: 2\n", "given twice"),
        ("run-id = 1\n", "`key: value`"),
        ("name: !!python/object/apply:os.getcwd []\n", "as YAML"),
        ("fraction-slow: 0,2\n", "fraction-slow cannot be '0,2'"),
        ("#" * 1_000_001, "not a settings file"),
    ],
    ids=range(5),
)
def test_ambiguous_files_are_refused(content, message, tmp_path):
    (tmp_path / "run.yaml").write_text(content)
    with pytest.raises(safl.SaflError, match=message):
        experiment_from([str(tmp_path / "run.yaml")])


def test_run_writes_the_tables_and_model_and_overwrites_nothing(tmp_path, capsys):
    command = ["run", "dataset-name=mnist-5k", "--out", str(tmp_path), "num-server-rounds=1"]
    assert main(command) == 0
    assert "virtual clock" in capsys.readouterr().out
    stored = safl.Run.load(tmp_path)
    again = safl.run(experiment_from([str(tmp_path / "config.json")]))
    assert stored.rounds.equals(again.rounds)
    assert np.array_equal(
        np.load(tmp_path / "model.npz")["fc3.bias"], again.arrays["fc3.bias"].numpy()
    )
    assert main(command) == 2
    assert "--overwrite" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "semiasync-deg=30"], "more than num-clients"),
        (["run", "nothing.yaml"], "nothing.yaml"),
        (["run", "run-id=1", "run-id"], "Expected key=value"),
        (["run", "name='FedAvg run-id=1"], "quot"),
        (["run", "--rounds=3"], "Unknown option"),
        (
            ["run", "dataset-name=mnist-5k", "data-distribution=dirichlet", "num-clients=200"],
            "smaller batch",
        ),
        (["reproduce", "seedz=3"], "Unknown notebook parameter 'seedz'. Did you mean 'seeds'?"),
        (["reproduce", "fairnes"], "Did you mean 'fairness'?"),
        (["reproduce", "fairness", "degrees=[30]"], "fairness: semiasync-deg (30) is more than"),
    ],
)
def test_bad_input_stops_with_one_message(words, message, tmp_path, capsys):
    assert main([*words, "--out", str(tmp_path / "out")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
