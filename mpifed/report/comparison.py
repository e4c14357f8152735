"""What a report compares: the groups of runs, the score, the target and the x axis."""

from collections import Counter

import pandas as pd

from mpifed.core.errors import InputError, suggest
from mpifed.core.scores import Target
from mpifed.report.groups import Group, best_of, bucketed, make_groups
from mpifed.report.options import Options
from mpifed.report.panels import arrange
from mpifed.report.style import spoken
from mpifed.results.finding import Found
from mpifed.results.shown import ShownRun
from mpifed.results.sweep_scores import OF_THE_CLIENTS

_MOST_DETAILED = 4
_X_COLUMNS = {"rounds": [], "time": ["seconds"], "bytes": ["bytes_down", "bytes_up"]}


class Comparison:
    def __init__(self, found: Found, options: Options) -> None:
        self.found, self.options, self.runs = found, options, found.runs
        self.groups = make_groups(found)
        self.columns = list(  # of rounds.csv, those with a value in some run
            dict.fromkeys(column for run in self.runs for column in run.filled_columns)
        )
        self._check()
        self.score = options.score or self._usual_score()
        self.target = options.target or self._usual_target()
        self.best_by = found.sweep["best_by"] if found.sweep else self._validation_score()
        self.best_per: list[str] = found.sweep["best_per"] if found.sweep else []
        self.best = self._tuned()
        self.panels = arrange(self.groups, self.best, self.best_by, self.best_per)

    @property
    def unit(self) -> str:
        return " or ".join(dict.fromkeys(run.unit for run in self.runs))

    @property
    def clients_own(self) -> str | None:
        """The score that stands for the test score of the runs with private layers."""
        filled = {c for run in self.runs if run.is_personal for c in run.filled_columns}
        return next((column for column in OF_THE_CLIENTS if column in filled), None)

    def spoken(self, column: str) -> str:
        """A column as a label. Beside secure runs, it is the simulated ones' labels that say so."""
        private = [run for run in self.runs if run.info.get("privacy")]
        is_simulated = column == "epsilon" and private and all(r.is_simulated for r in private)
        return "simulated " * bool(is_simulated) + spoken(column)

    def x_of(self, run: ShownRun) -> pd.Series:
        """Where each round lies on the x axis: nowhere, if the run has not recorded that."""
        rounds, columns = run.rounds, _X_COLUMNS[self.options.x]
        if rounds.empty or not set(columns) <= set(rounds):
            return pd.Series(dtype=float)
        if not columns:
            return run.known("round")
        return sum(map(run.known, columns[1:]), run.known(columns[0])).dropna().cumsum()

    @property
    def detailed(self) -> list[Group]:
        """The groups whose first run gets figures of its own."""
        begun = [g for g in self.groups if any(len(run.rounds) or run.ranks for run in g.runs)]
        if len(self.groups) <= _MOST_DETAILED or not begun:
            return self.groups[:_MOST_DETAILED]
        return [(self.best_by and best_of(begun, self.best_by)) or begun[0]]

    def _check(self) -> None:
        options = self.options
        known = list(dict.fromkeys(c for run in self.runs for c in run.rounds if c != "round"))
        target = options.target and options.target.column
        for flag, column in (("--score", options.score), ("--target", target)):
            if known and column and column not in known:
                raise InputError(
                    f"{flag}: no run has a column {column!r}. {suggest(column, known)}"
                )
        if known and not set(_X_COLUMNS[options.x]) <= set(known):
            raise InputError(f"--x {options.x}: no run has recorded that. Use --x rounds.")

    def _usual_score(self) -> str:
        tuned = ((self.found.sweep or {}).get("best_by") or "").replace("val_", "test_")
        choices = [tuned] if tuned.startswith("test_") and tuned != "test_loss" else []
        choices += ["test_accuracy", "test_loss", self.clients_own or "train_loss"]
        if (own := self.clients_own) and own.startswith("client_"):  # all runs can have it
            return own
        return next((column for column in choices if column in self.columns), "test_accuracy")

    def _usual_target(self) -> Target | None:
        stops = Counter(stop for run in self.runs if (stop := run.settings.get("stop_at")))
        return Target.parse(stops.most_common(1)[0][0]) if stops else None

    def _validation_score(self) -> str | None:
        """Nothing is ever chosen by a test score."""
        choices = [f"val_{self.score.partition('_')[2]}", "val_accuracy", "val_loss"]
        choices += ["client_accuracy_mean", "client_loss_mean"]
        begun = [run for run in self.runs if len(run.rounds)]
        shared = (c for c in choices if c in self.columns and all(c in r.rounds for r in begun))
        return next(shared, None)

    def _tuned(self) -> list[Group]:
        """In a sweep, the best group for each value of its `best_per`."""
        if not self.found.sweep or not self.best_by:
            return []
        contests = bucketed(self.groups, lambda group: tuple(map(group.facts.get, self.best_per)))
        winners = [best_of(own, self.best_by) for own in contests.values()]
        return [group for group in self.groups if group in winners]
