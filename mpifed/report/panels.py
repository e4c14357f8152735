"""Which groups get a curve, in which panel and with which look, so that many stay legible."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mpifed.report.groups import Group, best_of, bucketed, shared_keys
from mpifed.report.labels import describe
from mpifed.report.style import LOOKS, evenly_spread

_MOST_IN_ONE_PANEL = 10
_FEW_LINES = 8
_MOST_PANELS = 16


@dataclass(frozen=True, eq=False)
class Line:
    group: Group
    label: str
    look: dict[str, Any]


@dataclass(frozen=True)
class Panels:
    by_title: dict[str, list[Line]]
    left_out: str  # a sentence, if some groups have no line

    @property
    def lines(self) -> list[Line]:
        return [line for lines in self.by_title.values() for line in lines]


def arrange(
    groups: Sequence[Group], best: Sequence[Group], best_by: str | None, per: Sequence[str]
) -> Panels:
    """`best` are the winners of a sweep's tuning, one for each value of `per`."""
    total, left_out, tuned = len(groups), "", []
    if total > _MOST_IN_ONE_PANEL and 1 < len(best) < total:
        groups = best
        left_out = f"Of {total:,} groups, the {len(best):,} that {best_by} chose are drawn."
        if len(best) > _MOST_IN_ONE_PANEL:  # panels share a legend, but not what was chosen
            tuned = [key for key in best[0].keys if key not in per]
    keys = () if len(groups) <= _MOST_IN_ONE_PANEL else _facet_keys(groups, tuned)
    if keys is None:
        groups, keys, tuned = _capped(groups, best_by), (), []
        how = f"the best by {best_by}" if best_by else "evenly spread"
        left_out = f"Of {total:,} groups, {len(groups)} are drawn: {how}."
    labels = {group: group.label_without([*keys, *tuned]) or group.label for group in groups}
    looks = dict(zip(dict.fromkeys(labels.values()), LOOKS, strict=False))
    # Several panels share a legend, so there each one carries the remarks on its own lines.
    texts = {group: label if keys else group.remarked(label) for group, label in labels.items()}
    by_title = {
        title: [Line(group, texts[group], looks[labels[group]]) for group in own]
        for title, own in bucketed(groups, lambda group: _title(group, keys)).items()
    }
    return Panels(by_title, left_out)


def _title(group: Group, keys: Sequence[str]) -> str:
    return describe({key: group.facts[key] for key in keys}, group.keys)


def _facet_keys(groups: Sequence[Group], unnamed: Sequence[str]) -> tuple[str, ...] | None:
    """One or two settings with a panel for each value, if that leaves few enough lines."""
    shared = [key for key in shared_keys(groups) if key not in unnamed]
    choices = []
    for keys in [*itertools.combinations(shared, 1), *itertools.combinations(shared, 2)]:
        panels = len({_title(group, keys) for group in groups})
        lines = {group.label_without([*keys, *unnamed]) for group in groups}
        if 1 < panels <= _MOST_PANELS and 1 < len(lines) <= len(LOOKS) and "" not in lines:
            choices.append((len(lines) > _FEW_LINES, keys))
    return min(choices, key=lambda choice: choice[0])[1] if choices else None


def _capped(groups: Sequence[Group], best_by: str | None) -> list[Group]:
    if not best_by:
        return [groups[place] for place in evenly_spread(len(groups), _MOST_IN_ONE_PANEL)]
    rest = list(groups)
    for _ in range(_MOST_IN_ONE_PANEL):
        rest.remove(best_of(rest, best_by) or rest[0])
    return [group for group in groups if group not in rest]
