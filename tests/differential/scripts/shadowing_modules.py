import sys

for name in ("statistics", "psutil", "diag"):
    print(__import__(name).WHOSE)

from training import STEPS, build, step  # noqa: E402

model, optimizer = build()
for _ in range(STEPS):
    step(model, optimizer)
print([sys.modules[name].WHOSE for name in ("statistics", "psutil", "diag")], __import__("nvtx").WHOSE)
