"""Imports of optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import ``module``, or say which extra installs it. A fault inside an installed package passes through."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        advice = f'This part of jaxmv needs {package}. Install it with `pip install "jaxmv[{extra}]"`.'
        raise ModuleNotFoundError(advice, name=package) from error
