"""report.html: one page that holds its figures, and needs no network."""

import base64
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from mpifed.core.errors import InputError
from mpifed.report import figures
from mpifed.report.robustness import attack_facts
from mpifed.report.style import styled
from mpifed.results.reader import StoredRun


def write_report(runs: Sequence[StoredRun], out: Path) -> Path:
    """Write each figure as a PNG file and the page that holds them all, and return the page."""
    name_counts = Counter(run.path.name for run in runs)
    labelled = {
        run.path.name if name_counts[run.path.name] == 1 else str(run.path): run for run in runs
    }
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mpifed.report", "."), autoescape=True
    )
    page, images = out / "report.html", []
    try:
        out.mkdir(parents=True, exist_ok=True)
        with styled():
            for picture in figures.pictures(labelled):
                picture.figure.savefig(file := out / f"{picture.name}.png")
                images.append((picture.caption, base64.b64encode(file.read_bytes()).decode()))
        summaries = {label: _summary(run) for label, run in labelled.items()}
        html = templates.get_template("report.html.jinja").render(runs=summaries, images=images)
        page.write_text(html, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(
            f"cannot write in {out}: {error.strerror}. Choose another --out."
        ) from None
    return page


def _summary(run: StoredRun) -> dict[str, Any]:
    info, rounds = run.info, run.rounds
    facts = {"status": info["status"], "rounds": len(rounds)}
    for column in rounds.columns:
        if column.startswith(("test_", "val_")) and len(known := rounds[column].dropna()):
            facts[column.replace("_", " ")] = f"{known.iloc[-1]:.4f}"
    facts |= attack_facts(run)
    if len(rounds):
        facts["seconds a round (median)"] = f"{rounds['seconds'].median():.3g}"
    return {"facts": facts, "info": info}
