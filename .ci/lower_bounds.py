"""Print pip constraints that hold each dependency with a `>=` bound in pyproject.toml at that bound."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for group in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in group:
        if match := re.fullmatch(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)", requirement):
            print("{}=={}".format(*match.groups()))

# Later releases deprecate what the oldest matplotlib and scikit-learn use, and the tests make warnings errors.
print("pyparsing<3.3")
print("pytest<9")
