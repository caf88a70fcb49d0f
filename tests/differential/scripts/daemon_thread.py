"""The script ends while the thread that diag is tracing waits for more work."""

import threading

from training import build, digest, step

model, optimizer = build()
trained = threading.Event()


def serve():
    for _ in range(28):
        step(model, optimizer)
    trained.set()
    threading.Event().wait()


threading.Thread(target=serve, daemon=True).start()
trained.wait()
print(digest(model))
