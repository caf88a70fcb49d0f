import multiprocessing
import sys

from training import STEPS, build, digest, step


def inspect(model):
    return digest(model), "diag" in sys.modules


if __name__ == "__main__":
    model, optimizer = build()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for _ in range(STEPS):
            step(model, optimizer)
            print(pool.apply(inspect, (model,)))
