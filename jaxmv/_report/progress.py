"""A progress bar for long jobs, shown only where a person can be watching."""

import sys
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

_DELAY = 2.0  # Seconds before the bar appears.


def progress(items: Iterable[T], description: str) -> Iterable[T]:
    if not ("ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())):
        return items
    from tqdm import tqdm

    return tqdm(items, desc=description, unit=" chunks", delay=_DELAY, leave=False)
