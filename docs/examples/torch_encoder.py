"""Train a PyTorch encoder through a factor fit.

Six hidden signals measure one factor, and are mixed with six louder channels of noise. The encoder's outputs are
fitted by `efa` at every step, and the loss is the error of the fit's factor scores.
"""

import torch

import jaxmv as mv

torch.manual_seed(0)
factor = torch.randn(1000, 1)
sources = torch.cat([factor + 0.7 * torch.randn(1000, 6), 3 * torch.randn(1000, 6)], dim=1)
x = sources @ torch.linalg.qr(torch.randn(12, 12)).Q
train, test = slice(0, 700), slice(700, None)

encoder = torch.nn.Linear(12, 6, bias=False)
optimizer = torch.optim.Adam(encoder.parameters(), lr=0.02)


def agreement(rows):
    """The squared correlation of the true factor with its scores, whose sign is arbitrary."""
    fit = mv.efa(encoder(x[train]), 1, method="principal_component")
    return torch.corrcoef(torch.cat([fit.scores(encoder(x[rows])), factor[rows]], dim=1).T)[0, 1] ** 2


before = agreement(test).item()
for _ in range(100):
    optimizer.zero_grad()
    (1 - agreement(train)).backward()
    optimizer.step()
after = agreement(test).item()

print(f"Held-out variance of the factor that the scores explain: {before:.2f} before, {after:.2f} after")
assert before < 0.5 and after > 0.85
