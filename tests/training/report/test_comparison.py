import csv
import re
from pathlib import Path

import numpy as np
import pytest

import toolkit
from recipes import template
from tests.helpers import summary
from tests.training.report.test_report import train
from toolkit import InputError, compare_runs, keep_scores
from toolkit.commands.reporting import report_runs
from toolkit.training.report import charts

ARMS = {"slow": 1e-4, "fast": 1e-2}


@pytest.fixture
def runs():
    for arm, lr in ARMS.items():
        for seed in range(3):
            train(f"runs/{arm}-{seed}", f"lr={lr}", f"run.seed={seed}", "steps=10")
    return sorted(Path("runs").iterdir())


def test_arms_have_numpys_mean_and_deviation_in_python_a_terminal_a_table_and_a_page(runs, capsys):
    for index, run in enumerate(runs[:5]):
        keep_scores(run, "test", {"fscore": index**2, "name": "text", "classes": {"cat": float("nan")}})
    rows = compare_runs(runs).rows
    report_runs(runs, Path("arms.csv"))
    report_runs(runs, None)
    printed, page = capsys.readouterr().out, Path("comparison.html").read_text()
    written = list(csv.DictReader(Path("arms.csv").read_text().splitlines()))
    assert [(row["arm"], row["runs"], row["lr"]) for row in rows] == [("fast-*", 3, 1e-2), ("slow-*", 3, 1e-4)]
    for row, line in zip(rows, written, strict=True):
        losses = [summary(run)["metrics"]["val_loss"] for run in Path("runs").glob(row["arm"])]
        expected = np.mean(losses), np.std(losses, ddof=1)
        assert (row["val_loss"], row["val_loss std"]) == pytest.approx(expected)
        assert (float(line["val_loss"]), float(line["val_loss std"])) == pytest.approx(expected)
        assert all("{:.4g} ± {:.2g}".format(*expected) in text for text in (printed, page))
    assert [(row["test/fscore"], row["test/fscore n"]) for row in rows] == [(pytest.approx(5 / 3), 3), (12.5, 2)]
    assert "(2 of 3 runs)" in printed and "run.seed" not in printed and "test/name" not in printed
    assert "<polygon" in page


def test_a_band_spans_one_deviation_to_each_side():
    drawing = charts.chart("loss", [[(1, 10.0, 2.0), (2, 20.0, 1.0)]])
    band, line = (
        np.array(re.findall(r"[\d.]+,([\d.]+)", each), float) for each in re.findall('points="(.*?)"', drawing)
    )
    np.testing.assert_allclose(np.polyval(np.polyfit(line, [10, 20], 1), band), [12, 21, 19, 8], atol=0.02)


def test_what_is_no_replicate_gets_an_arm_of_its_own():
    for name, words in {"a": "", "b": "run.seed=1", "again": "", "edited": "run.seed=2"}.items():
        train(name, "steps=4", *words.split())
    train("stopped", "steps=4", "run.seed=3", "run.stop_at_step=2")
    Path("edited/recipe.py").write_text("# another method")
    comparison = compare_runs(["a", "b", "again", "edited", "stopped"])
    assert [(row["arm"], row["runs"]) for row in comparison.rows] == [
        ("a, b", 2),
        ("again", 1),
        ("edited", 1),
        ("stopped", 1),
    ]
    assert "stopped is stopped at step 2" in comparison.text and "recipe.py files differ" in comparison.text


def test_scores_hold_until_the_next_evaluation_or_more_training():
    train("a", "run.stop_at_step=20")
    keep_scores(Path("a"), "test", {"fscore": 0.25, "recall": 1})
    keep_scores(Path("a"), "test", {"fscore": 0.625})
    (row,) = compare_runs(["a"]).rows
    assert row["test/fscore"] == 0.625 and row["test/fscore std"] is None and "test/recall" not in row
    assert "<th>test/fscore</th><td>0.625" in Path("a/report.html").read_text()
    train("a")
    assert "test/fscore" not in compare_runs(["a"]).rows[0]


def test_scores_go_with_the_file_that_they_are_of():
    train("a", "steps=2")
    Path("a/result.txt").write_text("first")
    keep_scores(Path("a"), "test", {"fscore": 0.5}, files=["result.txt"])
    assert compare_runs(["a"]).rows[0]["test/fscore"] == 0.5
    Path("a/result.txt").write_text("second")
    assert "test/fscore" not in compare_runs(["a"]).rows[0]


def test_a_diverged_seed_is_missing_and_a_changed_run_stands_apart():
    train("s0", "steps=4")
    train("s1", "steps=4", "run.seed=1", "run.threads=1")
    train("changed", "steps=4", "run.seed=2", "lr=1e-6", "run.stop_at_step=2")
    train("changed", "steps=4", f"lr={template.Config().lr}", "run.allow_changes=true")
    with Path("s1/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "val_loss": null}\n')
    changed, seeds = compare_runs(["s0", "s1", "changed"]).rows
    assert (changed["runs"], seeds["runs"], seeds["val_loss n"]) == (1, 2, 1)
    assert seeds["val_loss"] == summary("s0")["metrics"]["val_loss"]


def test_scores_by_different_protocols_are_pointed_out():
    for seed, threshold in enumerate((0.05, 0.02)):
        train(f"s{seed}", "steps=2", f"run.seed={seed}")
        keep_scores(Path(f"s{seed}"), "mesh", {"fscore": 0.5}, {"threshold": threshold, "protocol": "plain"})
    assert repr(toolkit.compare_runs(["s0", "s1"])).endswith("computed with different threshold.")


def test_a_name_stays_text_and_a_users_table_stays():
    train("=cmd()", "steps=2")
    report_runs([Path("=cmd()")], Path("table.csv"))
    assert Path("table.csv").read_text().splitlines()[1].startswith("'=cmd(),1,")
    Path("own.csv").write_text("mine")
    with pytest.raises(InputError, match="did not write it"):
        report_runs([Path("=cmd()")], Path("own.csv"))
    with pytest.raises(InputError, match="list of run folders"):
        compare_runs([])
