import warnings

import torch


class Deprecated(torch.nn.Linear):
    def forward(self, x):
        warnings.warn("its caller's caller", stacklevel=4)
        return super().forward(x)


warnings.simplefilter("always")
model = Deprecated(4, 4)
for _ in range(40):
    with torch.autocast("cpu", dtype=torch.float32):
        model(torch.ones(4))
