"""The figures by rank, and what the report says about why a job was slow."""

import numpy as np
import pytest
from report.made_up import drawn, legend, timed, ys

from mpifed.report.diagnosis import findings
from mpifed.report.timing import Timing
from mpifed.results.snapshot import Snapshot


def said(folder):
    return " ".join(findings(Timing(Snapshot(folder))))


def even(workers=4, rounds=20):
    return np.ones((workers, rounds))


@pytest.mark.parametrize(
    ("examples", "cause"),
    [
        ([100, 100, 300, 100], "3.0 times the work, since a client cannot be split among ranks."),
        ([100, 100, 100, 100], "look at its machine"),
    ],
)
def test_a_straggler_is_named_with_its_host_its_cost_and_its_cause(tmp_path, examples, cause):
    run = timed(tmp_path / "run", even() * [[1], [1], [3], [1]], examples=examples)
    verdict = (
        "Rank 3 on node2 is a straggler: it computes 3.0 times as long as a typical rank, "
        "which costs 66% of the time."  # 2 s of 3.03
    )
    assert said(run).startswith(verdict) and cause in said(run)
    assert drawn(run)["timeline"].caption.endswith(verdict)


def test_half_the_ranks_on_a_slow_host_are_stragglers(tmp_path):
    run = timed(tmp_path / "run", even() * [[2], [2], [1], [1]])
    assert said(run).startswith("Ranks 1–2 on node1 are stragglers: they compute up to 2.0 times")


@pytest.mark.parametrize(("workers", "rounds"), [(2, 6), (3, 20), (8, 5), (64, 20), (32, 300)])
def test_noise_makes_no_straggler(tmp_path, workers, rounds):
    seconds = np.random.default_rng(0).lognormal(0, 0.4, (workers, rounds))
    seconds[1, 0] = 50  # compiling
    assert said(timed(tmp_path / "run", seconds)).startswith("No rank is a straggler.")


def test_other_causes_are_told_apart_from_a_straggler(tmp_path):
    stalled, idle, losses = even(), even(), even()
    stalled[1, 6] = 31
    idle[1:], losses[1:] = 0.01, np.nan
    causes = {
        "Rank 2 on node1 held up round 7 by 30 s.": timed(tmp_path / "a", stalled),
        "On average 75% of the workers have no client": timed(tmp_path / "b", idle, losses=losses),
        "The server, rank 0, computes for 75%": timed(tmp_path / "c", even(), server=3),
        "Communication takes 50%": timed(tmp_path / "d", even() / 50, server=0),
    }
    for cause, run in causes.items():
        assert said(run).startswith(f"No rank is a straggler. {cause}")


def test_the_figures_show_each_ranks_own_numbers(tmp_path):
    seconds, losses = np.array([[1.0, 2, 3], [4, 4, 4]]), np.array([[3, 2, 1], [6, np.nan, 4]])
    pictures = drawn(timed(tmp_path / "run", seconds, losses=losses))
    bars = [bar.get_height() for bar in pictures["time-by-rank"].figure.axes[0].patches]
    assert bars == pytest.approx([0.03, 6, 12, 0.06, 0.06, 0.06, 12, 6.03, 0.03])
    np.testing.assert_array_equal(
        pictures["timeline"].figure.axes[1].images[0].get_array()[1:], seconds
    )
    assert ys(pictures["scores-by-rank"].figure.axes[0]) == [[3, 2, 1], [6, 4]]
    assert legend(pictures["scores-by-rank"]) == ["rank 1", "rank 2"]


def test_one_slow_rank_shows_when_ranks_and_rounds_are_pooled(tmp_path, monkeypatch):
    monkeypatch.setattr("mpifed.report.ranks._MOST_ROWS", 10)
    seconds = even(69, 500)
    seconds[41, 250:] = 3
    pictures = drawn(timed(tmp_path / "run", seconds))
    cells = pictures["timeline"].figure.axes[1].images[0].get_array()
    assert cells.shape == (10, 250) and (cells[6, 125:] == 3).all() and (cells == 3).sum() == 125
    assert pictures["time-by-rank"].figure.axes[0].patches[0].get_data().values[42] == 1000


def test_a_missing_rank_a_short_log_and_a_cut_line_are_borne(tmp_path):
    run = timed(tmp_path / "run", even())
    for log in run.glob("r2-*"):
        log.unlink()
    (run / "r4-fed-comp-time.log").write_text("1.0\n1.0\n9.00")
    with (run / "rounds.csv").open("a") as rounds:
        rounds.write("21,0.")
    assert said(run) == (
        "No rank is a straggler. Rank 2 on node1 left no logs. "
        "Rank 4 on node2 logged fewer times than the others."
    )
    pictures = drawn(run)
    computing = pictures["time-by-rank"].figure.axes[0].patches[:5]
    assert [bar.get_height() for bar in computing] == pytest.approx([0.2, 20, 0, 20, 2])
    assert pictures["accuracy"].figure.axes[0].lines[0].get_xdata()[-1] == 20


def test_with_lanes_uneven_work_is_put_down_to_them(tmp_path):
    computing = even()
    computing[2] *= 3
    text = said(timed(tmp_path / "run", computing, examples=[100, 100, 300, 100], lanes=8))
    assert "whole batches of 8 clients. A smaller --lanes" in text
