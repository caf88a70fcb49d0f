"""It patches what diag watches, before and during diag's passes, and takes one patch off again."""

import collections
import gc

import torch
from training import build, digest, step

model, optimizer = build()
calls = collections.Counter()


def patch(owner, name, before=lambda *_: None):
    plain = getattr(owner, name)

    def patched(*arguments, **options):
        calls[name] += 1
        before(*arguments)
        return plain(*arguments, **options)

    setattr(owner, name, patched)
    return plain


patch(torch.nn.Module, "__call__")
patch(torch.utils.data.DataLoader, "__iter__")
for number in range(60):
    if number == 3:
        patch(torch.nn.Module, "_call_impl")
        plain_init = patch(torch.autocast, "__init__")
    if number == 10:
        patch(torch.optim.SGD, "step", lambda _: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01))
    if number == 32:
        gc.disable()
    if number == 50:
        torch.autocast.__init__ = plain_init
    with torch.autocast("cpu", enabled=False):
        step(model, optimizer, *torch.utils.data.DataLoader(torch.randn(4, 16), 4))
print(sorted(calls.items()), digest(model), gc.isenabled())
