"""Draw figures and a report.html from runs or sweeps. The last line printed is the report."""

from collections.abc import Sequence
from pathlib import Path

from mpifed.cli.flags import Parser
from mpifed.cli.notes import note
from mpifed.core.errors import InputError, suggest
from mpifed.core.scores import Target
from mpifed.core.values import convert
from mpifed.report.options import FORMATS, X_AXES, Options


def main(arguments: Sequence[str]) -> None:
    parser = Parser("plot", "FOLDER... [FLAGS]", __doc__)
    add = parser.add_argument
    add(
        "folders",
        nargs="*",
        type=Path,
        metavar="FOLDER",
        help="a run, a sweep, a folder of r<rank>-*.log files, or a folder that holds such",
    )
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="where to write (default: plots/ in the first FOLDER; plots-2/ if that is taken)",
    )
    add(
        "--format",
        default=",".join(FORMATS),
        metavar="LIST",
        help="the kinds of file to write each figure as (default: png,pdf,svg)",
    )
    add(
        "--x",
        default="rounds",
        metavar="AXIS",
        help="the x axis: rounds, time or bytes (default: rounds)",
    )
    add(
        "--score",
        metavar="COLUMN",
        help="the column of rounds.csv to compare by (default: the main test score)",
    )
    add(
        "--target",
        metavar="COLUMN=X",
        help="show what it took to reach this, such as test_accuracy=0.97 (default: --stop-at)",
    )
    add(
        "--heatmap",
        metavar="ROW,COLUMN",
        help="two settings to map the score by (default: those that differ)",
    )
    parsed = parser.parse(arguments)
    if not parsed.folders:
        parser.error("give the folder of a run or a sweep")
    options = Options(
        x=_one_of("--x", parsed.x, X_AXES),
        formats=tuple(_one_of("--format", own, FORMATS) for own in parsed.format.split(",")),
        score=parsed.score,
        target=convert(parsed.target, Target | None, "--target"),
        heatmap=None if parsed.heatmap is None else _pair(parsed.heatmap),
    )
    from mpifed.report.page import write_report

    folders = [folder.expanduser() for folder in parsed.folders]
    out = parsed.out.expanduser().absolute() if parsed.out else None
    print(write_report(folders, out, options, note))


def _one_of(flag: str, word: str, choices: Sequence[str]) -> str:
    if (known := word.strip().lower()) not in choices:
        raise InputError(f"{flag}: there is no {word!r}. {suggest(word, choices)}")
    return known


def _pair(text: str) -> tuple[str, str]:
    keys = [key.strip().lstrip("-").replace("-", "_") for key in text.split(",")]
    if len(keys) != 2 or not all(keys) or keys[0] == keys[1]:
        raise InputError(f"--heatmap takes two settings, such as attack,aggregator, not {text!r}.")
    return keys[0], keys[1]
