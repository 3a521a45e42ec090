"""Prints the dependencies of the package and of all its extras, without building it."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    print(*(x for x in requirements if not x.startswith(project["name"])), sep="\n")
