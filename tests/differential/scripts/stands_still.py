import time

from training import STEPS, build, digest, step

model, optimizer = build()
for number in range(2 * STEPS):
    step(model, optimizer)
    if number == STEPS:
        began = time.monotonic()
        time.sleep(12)
        print("slept in full:", time.monotonic() - began >= 12)
print(digest(model))
