import asyncio
import os
import signal

from training import STEPS, build, digest, step


async def train(name, model, optimizer):
    for _ in range(STEPS // 2):
        print(name, step(model, optimizer))
        await asyncio.sleep(0)


async def main():
    model, optimizer = build()
    signalled = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, signalled.set)
    await asyncio.gather(train("a", model, optimizer), train("b", model, optimizer))
    os.kill(os.getpid(), signal.SIGUSR1)
    await signalled.wait()
    print(digest(model))


asyncio.run(main())
