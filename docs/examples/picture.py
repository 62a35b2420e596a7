"""Draw the README's picture: `python docs/examples/picture.py docs/loadings.png`."""

import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

import jaxmv as mv

path = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(tempfile.mkdtemp()) / "loadings.png"
fit = mv.efa(mv.datasets.bfi(), 5)

figure, ax = plt.subplots(figsize=(5.6, 5.2), layout="constrained")
mv.plot.loadings(fit, ax=ax)
ax.set_title("Five factors of 25 personality items")
figure.savefig(path, dpi=100)
print(path)
