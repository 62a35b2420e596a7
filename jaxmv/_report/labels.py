"""How ordered labels were coded. An order that came about by accident, such as the alphabet's, shows here."""

from typing import Any

from .._input.checks import Names, listing
from .._input.frames import levels
from .summary import shortened

_CODINGS, _LEVELS = 10, 12  # More would not fit on one screen.


def _in_order(labels: tuple[Any, ...]) -> str:
    shown = [shortened(str(label)) for label in labels]
    return " < ".join(shown if len(shown) <= _LEVELS else [*shown[: _LEVELS - 3], "…", *shown[-2:]])


def coding_notes(*blocks: Names) -> list[str]:
    """A sentence for each order of labels, with the columns that share it. ``blocks`` are tables' names."""
    sharing: dict[tuple[Any, ...], list[str]] = {}
    for names in blocks:
        for name, labels in zip(names or (), levels(names), strict=True):
            if labels:
                sharing.setdefault(labels, []).append(shortened(name))
    notes = [
        f"Coded 0 to {len(labels) - 1} in {listing(names)}: {_in_order(labels)}." for labels, names in sharing.items()
    ]
    if len(notes) <= _CODINGS:
        return notes
    rest = [name for names in list(sharing.values())[_CODINGS:] for name in names]
    return [*notes[:_CODINGS], f"Other labels are coded in {listing(rest)}."]
