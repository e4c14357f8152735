"""The look that all figures share."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

# Okabe and Ito's palette, which stays distinct under colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
ROLE_COLOURS = {"honest": COLOURS[0], "attacker": COLOURS[5]}
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "savefig.dpi": 150,
    "text.parse_math": False,  # a $ in a name is only a $
}


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    figure: Figure


def styled() -> AbstractContextManager[None]:
    return matplotlib.style.context(_STYLE, after_reset=True)


def whole_ticks() -> MaxNLocator:
    return MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])


def log_y(axes: Axes) -> None:
    """Matplotlib's own labels for a log scale are maths, which the style leaves unparsed."""
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.yaxis.set_minor_formatter(NullFormatter())


def canvas(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_locator(whole_ticks())
    return figure, axes
