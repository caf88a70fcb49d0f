import multiprocessing
import sys

from training import STEPS, build, digest, step


def train(results):
    model, optimizer = build()
    for _ in range(STEPS):
        step(model, optimizer)
    results.put(digest(model))


if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    child = context.Process(target=train, args=(results := context.SimpleQueue(),))
    child.start()
    print(results.get())
    child.join()
    print(child.exitcode)
