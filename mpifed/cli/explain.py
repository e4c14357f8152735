"""Show what in an input moves a logit, under the models of one run or of two, and how alike
those maps are. The last line printed is the folder."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from mpifed.cli.flags import Parser
from mpifed.core.settings import Seed
from mpifed.core.values import Count, NonNegative, Whole, convert

if TYPE_CHECKING:
    from mpifed.report.explanations import Explanation


def main(arguments: Sequence[str]) -> None:
    parser = _parser()
    parsed = parser.parse(arguments)
    if len(parsed.runs) > 2:
        parser.error("give one run, or two to compare")
    rows = convert(parsed.inputs, tuple[Whole, ...], "--inputs")
    rounds = convert(parsed.rounds, tuple[Whole | Literal["last"], ...], "--rounds")
    numbers = {
        name: convert(value, kind, f"--{name}")
        for name, kind in {
            "steps": Count,
            "draws": Count,
            "noise": NonNegative,
            "seed": Seed,
        }.items()
        if (value := getattr(parsed, name)) is not None
    }
    from mpifed.api import Run

    runs = [Run(path) for path in parsed.runs]
    from mpifed.studies.explanation import explain
    from mpifed.studies.explanation_inputs import Wanted
    from mpifed.studies.explanation_maps import Mapper

    wanted = Wanted(rows, parsed.label, parsed.dataset, parsed.data_dir, parsed.trust_code)
    out = parsed.out or runs[-1].path / "explain"
    found = explain(runs, rounds, wanted, Mapper(**numbers), out, _note)
    if found.pairs:
        print(_table(found), end="\n\n")
    print(out)


def _parser() -> Parser:
    parser = Parser("explain", "RUN [RUN] [FLAGS]", __doc__)
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a results folder; the clean one first")
    add("--inputs", default="", metavar="LIST", help="test rows (default: an attack's, or 0 to 3)")
    add(
        "--rounds",
        default="last",
        metavar="LIST",
        help="such as 2,5,last (default: last); earlier ones need a run with --save-weights",
    )
    add(
        "--class",
        dest="label",
        default="true",
        metavar="CLASS",
        help="whose logit: true (the default), target for the attacker's, a name or a number",
    )
    add("--out", type=Path, metavar="DIR", help="default: explain/ in the last RUN")
    add("--steps", metavar="N", help="points on the path of integrated gradients (default: 64)")
    add("--draws", metavar="N", help="SmoothGrad's noisy copies (default: 50)")
    add("--noise", metavar="X", help="their deviation over the input's range (default: 0.15)")
    add("--seed", metavar="N", help="fixes that noise (default: 0)")
    add("--data-dir", metavar="DIR", help="where the run's named data set is now")
    add("--dataset", metavar="SPEC", help="where the run's own data file is now")
    add("--trust-code", action="store_true", help="run the Python files that the runs name")
    return parser


def _note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def _table(found: "Explanation") -> str:
    import pandas as pd

    rows = []
    for pair, similarity in zip(found.pairs, found.similarity, strict=True):
        rounds = " and ".join(map(str, sorted({found.models[model][1] for model in pair})))
        named = [*zip(found.rows, map(found.class_name, found.classes), similarity, strict=True)]
        mean = [("mean", "", similarity.mean(axis=0))] if len(named) > 1 else []
        for row, label, by_method in [*named, *mean]:
            rows.append([rounds, row, label, *(f"{a:.3f} / {b:6.3f}" for a, b in by_method)])
    table = pd.DataFrame(rows, columns=["round", "input", "class", *found.methods])
    return f"cosine / Spearman, {' against '.join(found.runs)}\n{table.to_string(index=False)}"
