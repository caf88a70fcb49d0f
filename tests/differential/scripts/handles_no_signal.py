import time

from training import build, step

model, optimizer = build()
for _ in range(28):
    step(model, optimizer)
print("ready", flush=True), time.sleep(60)
