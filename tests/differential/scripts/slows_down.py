import time

from training import build, digest, step

model, optimizer = build()
for number in range(600):
    step(model, optimizer)
    time.sleep(0.001)
    if number >= 300:
        time.sleep(0.01)  # <- the fault
print(digest(model))
