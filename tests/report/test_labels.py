import numpy as np
import pandas as pd
import pytest

import jaxmv as mv
from tests.support import simulate

CODES = np.digitize(simulate(300, 14, 1), [-0.5, 0.5])


def labelled(*codings):
    columns = [pd.Categorical.from_codes(CODES[:, j], labels, ordered=True) for j, labels in enumerate(codings)]
    return pd.DataFrame(dict(zip("abcdefghijklmn", columns, strict=False)))


@pytest.mark.parametrize(
    "fit", [lambda x: mv.efa(x, 1), lambda x: mv.efa(mv.polychoric(x), 1), lambda x: mv.cfa(x, {"f": list(x)})]
)
def test_a_summary_shows_each_order_of_labels_once(fit):
    found = fit(labelled(*[["agree", "disagree", "neutral"]] * 3, ["no", "maybe", "yes"], [1, 2, 3]))
    assert [line for line in str(found).splitlines() if line.startswith("Coded")] == [
        "Coded 0 to 2 in a, b and c: agree < disagree < neutral.",
        "Coded 0 to 2 in d: no < maybe < yes.",
    ]
    assert "agree &lt; disagree &lt; neutral" in found._repr_html_()


def test_many_orders_of_labels_are_cut_short():
    text = str(mv.efa(labelled(*[["low", "middle", f"top {j}"] for j in range(14)]), 1))
    assert text.count("Coded") == 10 and "Other labels are coded in k, l, m and n." in text
