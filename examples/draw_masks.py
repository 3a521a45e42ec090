"""Draws some masks and patterns side by side. Needs the `plot` extra."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import jax_sparse_attn as jsa
from jax_sparse_attn import masks

LENGTH = 256


def draw() -> Figure:
    random, shape = np.random.default_rng(0), (LENGTH, LENGTH)
    rules = {
        "window and prefix": masks.causal() & (masks.window(47) | masks.prefix(8)),
        "documents": masks.causal() & masks.segments(np.repeat(range(4), [90, 30, 80, 56])),
        "strided": masks.causal() & (masks.window(15) | masks.strided(16)),
        "image": masks.neighborhood((16, 16), 2),
        "blocks": masks.blocks(random.random((16, 16)) < 0.2, 16),
    }
    patterns: dict[str, jsa.BlockPattern | jsa.TopKPattern] = {
        name: jsa.BlockPattern.from_mask(mask, shape) for name, mask in rules.items()
    }
    patterns["top-k or graph"] = jsa.TopKPattern(random.integers(0, LENGTH, (LENGTH, 8)), LENGTH)

    figure = Figure((12, 2.3), layout="constrained")
    panels = figure.subplots(1, len(patterns))
    for axes, (name, pattern) in zip(panels, patterns.items(), strict=True):
        pattern.plot(axes).set(title=name, xlabel="", ylabel="", xticks=[], yticks=[])
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, nargs="?", default=Path("masks.png"))
    draw().savefig(parser.parse_args().picture)


if __name__ == "__main__":
    main()
