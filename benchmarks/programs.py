"""Reads the text of compiled programs."""

import math
import re

Array = tuple[str, tuple[int, ...]]


def instructions(text: str, opcode: str) -> list[str]:
    """Each one's line, after the name of its result."""
    return re.findall(rf"= (.*? {opcode}(?:-start)?\(.*)", text)


def _arrays(line: str) -> list[Array]:
    """The dtype and shape of each of an instruction's results."""
    results = re.split(r" [a-z-]+\(", line)[0]
    found = re.findall(r"(\w+)\[([\d,]*)\]", results)
    return [(dtype, tuple(int(n) for n in shape.split(",") if n)) for dtype, shape in found]


def gathered_floats(text: str) -> list[Array]:
    """What devices gather or exchange wholesale."""
    lines = [x for name in ("all-gather", "all-to-all") for x in instructions(text, name)]
    return [array for line in lines for array in _arrays(line) if "f" in array[0]]


def kernel_results(text: str) -> list[int]:
    """The number of elements in the first result of each of our calls."""
    lines = [x for x in instructions(text, "custom-call") if 'target="jsa_' in x]
    return [math.prod(_arrays(x)[0][1]) for x in lines if "jsa_transpose" not in x]


def bytes_received(text: str, devices: int) -> list[int]:
    """By each device, in all of a program's collective-permutes."""
    received = [0] * devices
    for line in instructions(text, "collective-permute"):
        size = sum(math.prod(shape) * _item_size(dtype) for dtype, shape in _arrays(line) if shape)
        # An asynchronous one's result repeats its operands.
        size //= 2 if "collective-permute-start" in line else 1
        for target in re.findall(r"\{\d+,(\d+)\}", line.partition("source_target_pairs=")[2]):
            received[int(target)] += size
    return received


def _item_size(dtype: str) -> int:
    return 1 if dtype == "pred" else int(dtype.lstrip("bfsu")) // 8
