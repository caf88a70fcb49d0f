from concurrent.futures import ThreadPoolExecutor

from training import STEPS, build, digest, step

model, optimizer = build()
pools = [ThreadPoolExecutor(1), ThreadPoolExecutor(1)]
for number in range(STEPS):
    pools[number % 2].submit(step, model, optimizer).result()
print(digest(model))
