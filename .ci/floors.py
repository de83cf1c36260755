"""Print the floors in pyproject.toml, with those of the `sgn` extra, as exact requirements."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["sgn"]:
    if "!=" in requirement:  # a release to avoid, of a package that only JAX uses
        continue
    if not re.fullmatch(r"[\w.\[\]-]+>=[\d.]+", requirement):
        raise SystemExit(f"{requirement} has no floor to test. Write it as NAME>=VERSION.")
    print(requirement.replace(">=", "=="))
