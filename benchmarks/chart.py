"""Draws the tables of docs/performance.md that set calls beside their fastest peer and floor."""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
SECTIONS = {"Models' calls on a GPU": "Models' calls", "Block masks on a GPU": "Plain masks"}
PHASES = "forward", "with backward"
WIN, LOSS = "#1f5fa8", "#d1495b"


class Case(NamedTuple):
    name: str
    speeds: list[float]  # over the fastest peer's, for each phase
    floors: list[float]  # in percent of our time


def cases_in(page: str, heading: str) -> list[Case]:
    """The rows of a section's first table, less those that no peer was timed on."""
    paragraphs = page.split(f"## {heading}")[1].split("\n\n")
    table = next(x for x in paragraphs if x.startswith("|"))
    columns, _, *rows = ([x.strip() for x in line.split("|")[1:-1]] for line in table.splitlines())
    floor = columns.index("Floor / ours")
    return [Case(row[0], numbers_in(row[-1]), numbers_in(row[floor])) for row in rows if row[-1]]


def numbers_in(cell: str) -> list[float]:
    return [float(x) for x in re.findall(r"[\d.]+", cell)]


def draw_panel(axes: Axes, cases: list[Case], phase: int) -> None:
    speeds = [case.speeds[phase] for case in cases]
    bars = axes.barh(
        [x.name for x in cases], speeds, color=[LOSS if x < 1 else WIN for x in speeds]
    )
    labels = [f"{x.speeds[phase]:.2f}x, {x.floors[phase]:.0f}% of floor" for x in cases]
    axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.6, zorder=0)
    axes.margins(x=0.35, y=0.02)
    axes.yaxis.set_inverted(True)
    axes.spines[["top", "right"]].set_visible(False)


def draw(page: str) -> Figure:
    tables = {title: cases_in(page, heading) for heading, title in SECTIONS.items()}
    figure, heights = Figure((10, 5.5), layout="constrained"), [*map(len, tables.values())]
    grid = figure.subplots(len(tables), 2, sharex=True, sharey="row", height_ratios=heights)
    for panels, (title, cases) in zip(grid, tables.items(), strict=True):
        for phase, axes in enumerate(panels):
            draw_panel(axes, cases, phase)
            axes.set_title(f"{title}, {PHASES[phase]}", fontsize=10)
    figure.supxlabel("Speed over the fastest peer's (red is a loss)", fontsize=10)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, nargs="?", default=PAGE.with_name("speed.png"))
    draw(PAGE.read_text(encoding="utf-8")).savefig(parser.parse_args().picture)


if __name__ == "__main__":
    main()
