"""bfi: 2,800 people's answers to 25 items of six categories, with empty cells."""

from functools import partial

from .. import data, peers, problems
from ..harness.jobs import Job
from ..harness.verdicts import OverheadUnder
from ..ours import NUMPY, PANDAS, POLARS


def jobs(quick: bool) -> list[Job]:
    bfi = partial(data.real, "bfi")
    polychoric_peers = [peers.in_r("R lavaan", "lavaan_polychoric")]
    if not quick:
        polychoric_peers.append(peers.in_r("R psych", "psych_polychoric"))
    return [
        problems.polychoric(
            "polychoric", "polychorics of bfi, 2,800×25", bfi, polychoric_peers, targets=problems.faster(50)
        ),
        problems.full_information(
            "fiml", "full-information ML of bfi, m=5, unrotated", bfi, targets=problems.faster(40)
        ),
        problems.ml(
            "frames",
            "ML + varimax of bfi's complete rows, m=5",
            partial(data.real, "bfi_complete"),
            5,
            [],
            (NUMPY, PANDAS, POLARS),
            targets=[OverheadUnder(1e-3, "NumPy", on=("pandas", "Polars"))],
        ),
    ]
