"""The engine waits with a timeout, so it often wakes for nothing."""

import queue
import threading
import time

import torch
from training import build_model

model, requests, answers = build_model().eval(), queue.Queue(), queue.Queue()


@torch.no_grad()
def engine():
    while True:
        try:
            number = requests.get(timeout=0.002)
        except queue.Empty:
            continue
        if number is None:
            return
        answers.put(model(torch.ones(16) * number).item())


threading.Thread(target=engine).start()
for number in range(60):
    time.sleep(0.01)
    requests.put(number)
    print(answers.get())
requests.put(None)
