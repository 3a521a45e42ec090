"""Writes api.md from the package's docstrings. `make docs` runs it, and a test compares the two."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax_sparse_attn as jsa

PAGE = Path(__file__).with_name("api.md")


def members(owner: Any) -> Iterator[tuple[str, Any]]:
    """Its own public ones, with modules last."""
    names = getattr(owner, "__all__", None) or [x for x in dir(owner) if not x.startswith("_")]
    for name in sorted(names, key=lambda name: inspect.ismodule(getattr(owner, name))):
        value = getattr(owner, name)
        where = value.fget if isinstance(value, property) else value
        if (getattr(where, "__module__", None) or getattr(where, "__name__", "")).startswith(
            jsa.__name__
        ):
            yield name, value


def signature(function: Any) -> str:
    """Without annotations, which each version of Python and JAX prints in its own way."""
    parameters = [
        x.replace(annotation=x.empty)
        for x in inspect.signature(function).parameters.values()
        if x.name != "self" and not x.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def markdown(docstring: str) -> str:
    prose, *sections = re.split(r"^(Args|Returns|Raises):\n", docstring, flags=re.MULTILINE)
    parts = [prose.strip()]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title == "Args":
            parts.append(
                re.sub(r"^  (\*{0,2}\w[\w, ]*):", r"- `\1`:", body, flags=re.MULTILINE).strip()
            )
        else:
            parts.append(f"**{title}** {inspect.cleandoc(body)}")
    return "\n\n".join(parts)


def sections(path: str, value: Any, seen: dict[Any, str], level: int = 3) -> Iterator[str]:
    """What a class inherits is described once."""
    if value in seen:
        yield f"`{path}` is as `{seen[value]}`."
        return
    seen[value] = path
    yield f"{'#' * (2 if inspect.ismodule(value) else level)} {path}"
    if callable(value) and signature(value) != "()":
        yield f"`{path.rpartition('.')[2]}{signature(value)}`"
    yield markdown(inspect.getdoc(value) or "")
    if inspect.ismodule(value) or inspect.isclass(value):
        for name, member in members(value):
            yield from sections(f"{path}.{name}", member, seen, 3 + inspect.isclass(value))


def page() -> str:
    start = "# API", "`make docs` writes this page from the docstrings. `jsa` is `jax_sparse_attn`."
    return "\n\n".join([*start, *sections("jsa", jsa, {})]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
