import threading

from training import STEPS, build, digest, step

model, optimizer = build()
for _ in range(STEPS):
    step(model, optimizer)
    threading.Thread(target=digest, args=(model,)).start()
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join()
print(digest(model), threading.active_count())
