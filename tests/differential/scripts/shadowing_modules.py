import sys

for name in ("statistics", "diag"):
    print(__import__(name).WHOSE)

from training import STEPS, build, step  # noqa: E402

model, optimizer = build()
for _ in range(STEPS):
    step(model, optimizer)
print([sys.modules[name].WHOSE for name in ("statistics", "diag")], __import__("nvtx").WHOSE)
