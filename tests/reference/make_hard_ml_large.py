"""Write ``hard_ml_large.json``: the optimum that R's ``factanal`` reaches on each ``large_hard_problem``.

python -m tests.reference.make_hard_ml_large, with ``Rscript`` on the path.
"""

import json
import subprocess

import numpy as np

from tests.support import REFERENCE, large_hard_problem

FACTANAL = """
given <- scan(file("stdin"), quiet = TRUE)
r <- matrix(given[-1], sqrt(length(given) - 1))
cat(format(tryCatch(factanal(covmat = r, factors = given[1])$criteria[[1]], error = function(e) NaN), digits = 15))
"""


def case(seed):
    correlation, _, m = large_hard_problem(seed)
    numbers = " ".join(map(str, [m, *correlation.ravel().tolist()]))
    answer = subprocess.run(["Rscript", "-e", FACTANAL], input=numbers, capture_output=True, text=True, check=True)
    value = float(answer.stdout)
    return {
        "seed": seed,
        "log_det": np.linalg.slogdet(correlation)[1],
        "factanal_discrepancy": None if np.isnan(value) else value,
    }


if __name__ == "__main__":
    lines = ",\n".join(json.dumps(case(seed)) for seed in range(160))
    (REFERENCE / "hard_ml_large.json").write_text(f"[\n{lines}\n]\n")
