import os

from training import build, step

model, optimizer = build()
for _ in range(32):
    print(step(model, optimizer), flush=True)
os._exit(5)
