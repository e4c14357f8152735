"""The numbers in the figures that compare runs."""

import csv
import io
import itertools

import numpy as np
import pytest
from report.made_up import compared, drawn, legend, stored, swept, ys

from mpifed.core.scores import Target
from mpifed.report import table
from mpifed.results.sweep import StoredSweep


def band(axes, x):
    corners = axes.collections[0].get_paths()[0].vertices
    return sorted(set(corners[corners[:, 0] == x, 1]))


def test_seeds_are_a_mean_with_a_band_only_as_far_as_all_of_them_go(tmp_path):
    for seed, accuracy in enumerate([[0.1, 0.5], [0.2, 0.7, 0.8, 0.9], [0.3, 0.9], []]):
        stored(tmp_path / f"seed{seed}", accuracy, seed=seed)
    picture = drawn(tmp_path)["accuracy"]
    [axes] = picture.figure.axes
    assert ys(axes) == [[0.2, 0.7], [0.7, 0.8, 0.9]]
    assert band(axes, 1) == pytest.approx([0.1, 0.3]) and band(axes, 2) == pytest.approx([0.5, 0.9])
    assert axes.lines[1].get_linewidth() < axes.lines[0].get_linewidth()
    assert "mean of 3 seeds" in picture.caption and "thin lines" in picture.caption


@pytest.mark.parametrize(
    ("x", "expected"), [("rounds", [2, 4]), ("time", [6, 12]), ("bytes", [220, 440])]
)
def test_the_x_axis_counts_the_rounds_without_an_evaluation_too(tmp_path, x, expected):
    for seed, seconds in enumerate([2, 4]):
        stored(
            tmp_path / f"{seed}", [None, 0.5, None, 0.7], seed=seed, columns={"seconds": seconds}
        )
    [line] = drawn(tmp_path, x=x)["accuracy"].figure.axes[0].lines
    assert line.get_xdata().tolist() == expected


def test_a_long_curve_is_thinned_but_keeps_its_spikes(tmp_path):
    accuracy = np.full(10_000, 0.8)
    accuracy[[1234, 7777]] = 0.1, 0.95
    [line] = drawn(stored(tmp_path / "run", accuracy))["accuracy"].figure.axes[0].lines
    shown = dict(line.get_xydata())
    assert len(shown) <= 1100 and (shown[1235], shown[7778], shown[10_000]) == (0.1, 0.95, 0.8)


def test_a_mean_cost_of_a_target_needs_every_seed_to_reach_it(tmp_path):
    curves = {1: [[0.9], [0.1, 0.2, 0.8, 0.1]], 2: [[0.1, 0.85], [0.1, 0.2, 0.3]]}
    for lr, seed in itertools.product(curves, (0, 1)):
        stop = "test_accuracy=0.8"
        stored(tmp_path / f"{lr}-{seed}", curves[lr][seed], lr=lr, seed=seed, stop_at=stop)
    [axes] = drawn(tmp_path)["to-target"].figure.axes
    assert [bar.get_width() for bar in axes.patches] == [2]
    assert [list(line.get_xdata()) for line in axes.lines] == [[1, 3], [], [2], [3]]
    assert [text.get_text() for text in axes.texts] == ["2", "1 of 2 reached it"]


def test_a_loss_that_blows_up_does_not_flatten_the_others(tmp_path):
    for lr, losses in ((0.1, [2, 1]), (0.2, [2, 0.5]), (9, [3, 1e30])):
        stored(tmp_path / str(lr), columns={"test_loss": losses}, lr=lr)
    picture = drawn(tmp_path)["loss"]
    assert picture.figure.axes[0].get_ylim() == pytest.approx((0.5 / 1.3, 3 * 1.3))
    assert "leave the picture" in picture.caption


def test_a_failed_seed_is_left_out_and_counted(tmp_path):
    stored(tmp_path / "a", [0.8])
    stored(tmp_path / "b", [0.1], seed=1, info={"status": "failed"})
    [row] = csv.DictReader(io.StringIO(table.as_csv(compared(tmp_path))))
    assert (row["cells"], row["runs"], row["test_accuracy_mean"]) == ("2", "1", "0.8")


def test_a_loss_reaches_its_target_from_above(tmp_path):
    run = stored(tmp_path / "run", [0.1] * 3, columns={"test_loss": [3, 1, 0.5]})
    [axes] = drawn(run, target=Target("test_loss", 1.5), x="time")["to-target"].figure.axes
    assert axes.patches[0].get_width() == 4


@pytest.fixture
def tuned(tmp_path):
    """Attack × rule × rate × seed. Validation prefers the rate that the test set does not."""
    cells = []
    for row, column, lr, seed in itertools.product((0, 1), (0, 1, 2), (1, 2), (0, 1)):
        values = {"attack": "ab"[row], "aggregator": "xyz"[column], "lr": lr, "seed": seed}
        accuracy = 0.1 * column + 0.4 * row + 0.02 * seed + 0.2 * (lr == 1)
        cells.append((values, {"accuracy": [accuracy], "columns": {"val_accuracy": lr / 4}}))
    return swept(tmp_path / "sweep", cells, best_per=["attack", "aggregator"])


def cells_of(picture):
    return picture.figure.axes[0].collections[0].get_array().filled(np.nan)


def test_a_heat_map_takes_the_rate_that_validation_chose(tuned):
    pictures = drawn(tuned)
    np.testing.assert_allclose(
        cells_of(pictures["heatmap"]), [[0.01, 0.11, 0.21], [0.41, 0.51, 0.61]]
    )
    assert pictures["heatmap"].figure.axes[0].texts[0].get_text() == "0.010\n± 0.014\nlr=2"
    assert legend(pictures["accuracy"]) == [
        f"attack={attack}, aggregator={rule}, lr=2" for attack in "ab" for rule in "xyz"
    ]


def test_what_a_sweep_compares_is_never_chosen_away(tuned):
    pictures = drawn(tuned, heatmap=("lr", "aggregator"))
    assert "for attack=b." in pictures["heatmap-2"].caption
    np.testing.assert_allclose(cells_of(pictures["heatmap-2"])[:, 0], [0.61, 0.41])


def test_without_validation_a_sweep_gets_the_fewest_maps_that_hide_nothing(tmp_path):
    cells = []
    for split, case, lr in itertools.product(("iid", "shards"), ("sgd", "avg"), (1, 2, 3)):
        accuracy = [0.1] * lr * (1 + (split == "shards")) + [0.9 if case == "avg" else 0.2]
        given = {"accuracy": accuracy, "stop_at": "test_accuracy=0.9"}
        cells.append(({"partition": split, "case": case, "lr": lr}, given))
    picture = drawn(swept(tmp_path / "sweep", cells, None))["heatmap-to-target-2"]
    assert "by partition and lr, for avg." in picture.caption
    np.testing.assert_array_equal(cells_of(picture), [[2, 3, 4], [3, 5, 7]])


def test_the_table_agrees_with_the_sweeps_own_summary(tuned):
    shown, summary = compared(tuned), StoredSweep(tuned).summary
    rows = list(csv.DictReader(io.StringIO(table.as_csv(shown))))
    for column in ("test_accuracy_mean", "test_accuracy_std"):
        assert [float(row[column]) for row in rows] == pytest.approx(summary[column].tolist())
    assert [row["is_best"] for row in table.for_page(shown)["rows"]] == summary["best"].tolist()


def test_plain_runs_get_a_heat_map_that_marks_what_is_unfinished_or_diverged(tmp_path):
    stored(tmp_path / "a", [0.1], lr=10, batch_size=1)
    stored(tmp_path / "b", [0.2], lr=2, batch_size=1)
    stored(tmp_path / "b2", [0.9, None], lr=2, batch_size=1, seed=1)
    stored(tmp_path / "c", [0.3, None], lr=2, batch_size=5, info={"status": "running"})
    picture = drawn(tmp_path)["heatmap"]
    np.testing.assert_array_equal(cells_of(picture), [[np.nan, 0.1], [0.3, np.nan]])
    assert [text.get_text() for text in picture.figure.axes[0].texts] == ["–", "0.100", "0.300*"]


@pytest.mark.parametrize(("keep_best", "final"), [("val_loss", 0.5), ("test_accuracy", 0.6)])
def test_only_validation_chooses_a_round_and_only_among_the_sweeps(tmp_path, keep_best, final):
    resumed = {"accuracy": [0.5, 0.7, 0.6, 0.9], "columns": {"val_loss": [1, 2, 3, 0]}}
    sweep = swept(tmp_path / "sweep", [({"keep_best": keep_best}, resumed)], rounds=3)
    assert compared(sweep).groups[0].score("test_accuracy")[0] == final


def test_privacy_and_bytes_are_drawn_for_the_runs_that_have_the_score(tmp_path):
    terms = {"privacy": {"noise": 1, "delta": 1e-5, "accountant": "rdp", "rate": 1}}
    stored(tmp_path / "a", [0.6, 0.9])
    stored(tmp_path / "b", columns={"epsilon": [2, 3]}, info=terms, privacy="dp", compress="topk")
    stored(tmp_path / "regression", [None, None], columns={"test_loss": 1}, task="regression")
    pictures = drawn(tmp_path)
    [privacy], [sent] = (pictures[f"against-{cost}"].figure.axes for cost in ("epsilon", "bytes"))
    assert ys(privacy) == [[0.9, 0.9], [0.5, 0.7]] and "δ = 1e-05, RDP" in privacy.get_xlabel()
    assert privacy.lines[1].get_xdata().tolist() == [2, 3]
    assert [line.get_xdata().tolist() for line in sent.lines] == [[10, 20]] * 2
