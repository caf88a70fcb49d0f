import multiprocessing
import os
import pickle
import sys

from training import STEPS, build, digest, step


def inspect(model):
    threads = os.listdir("/proc/self/task")
    return digest(model), b"diag" in pickle.dumps(model), len(threads), sys.getprofile(), sorted(os.environ.items())


if __name__ == "__main__":
    model, optimizer = build()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for _ in range(STEPS):
            step(model, optimizer)
            print(pool.apply(inspect, (model,)))
