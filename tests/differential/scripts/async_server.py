"""Requests overlap, fail, time out and are cancelled, and the handler is looked at as a framework would."""

import asyncio
import inspect
import pickle
import traceback

import torch
from training import build_model

model = build_model().eval()


async def handle(number: int, *, scale=2.0):
    """Its own words."""
    try:
        await asyncio.sleep(0)
        if number % 7 == 3:
            await asyncio.Event().wait()
        with torch.no_grad():
            answer = model(torch.ones(16 - (number % 11 == 5)) * number * scale)
        await asyncio.sleep(0)
        return answer.item()
    finally:
        print("leaving", number)


async def main():
    for first in range(0, 90, 3):
        tasks = [asyncio.create_task(handle(number)) for number in range(first, first + 3)]
        for _ in range(4):
            await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
            try:
                print(await task)
            except (RuntimeError, asyncio.CancelledError):
                traceback.print_exc()


asyncio.run(main())
print(inspect.signature(handle), inspect.iscoroutinefunction(handle), inspect.getsource(handle), handle.__doc__)
print(pickle.dumps(handle), inspect.getfullargspec(handle))
