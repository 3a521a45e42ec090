"""Draws the times that `benchmarks.block --json` wrote, as speeds over FlexAttention's."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from .block_cases import CASES

# Each entrant's label and colour.
ENTRANTS = {
    "ours": ("jax_sparse_attn", "#1f5fa8"),
    "fa4": ("FlashAttention-4", "#6aa84f"),
    "flex": ("FlexAttention", "#e69f00"),
    "cudnn": ("cuDNN", "#999999"),
}


def draw(times: dict[str, dict[str, list[float]]]) -> Figure:
    cases = [name for name in CASES if name in times]
    entrants = [x for x in ENTRANTS if any(x in times[case] for case in cases)]
    figure, width = Figure((10, 5), layout="constrained"), 0.8 / len(entrants)
    panels = figure.subplots(2, sharex=True)
    for phase, (axes, title) in enumerate(zip(panels, ("forward", "with backward"), strict=True)):
        for number, entrant in enumerate(entrants):
            speeds = [
                times[case]["flex"][phase] / times[case].get(entrant, [np.nan] * 2)[phase]
                for case in cases
            ]
            places = np.arange(len(cases)) + width * (number + 0.5) - 0.4
            label, colour = ENTRANTS[entrant]
            bars = axes.bar(places, speeds, width, label=label, color=colour)
            if entrant == "ours":
                axes.bar_label(bars, fmt="%.2f", fontsize=8)
        axes.set_ylabel(title)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_title("Speed over FlexAttention's (higher is faster)")
    panels[0].legend(frameon=False, ncols=len(entrants), loc="upper left")
    panels[1].set_xticks(range(len(cases)), cases, fontsize=8)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    draw(json.loads(arguments.times.read_text())).savefig(arguments.picture)


if __name__ == "__main__":
    main()
