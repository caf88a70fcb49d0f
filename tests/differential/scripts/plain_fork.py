"""The children leave through Python's own exit, with its handlers and destructors."""

import os
import sys

from training import STEPS, build, digest, step

model, optimizer = build()
for number in range(STEPS):
    step(model, optimizer)
    if number in (2, 12, 27, 31):
        sys.stdout.flush()
        if not (child := os.fork()):
            print([step(model, optimizer) for _ in range(STEPS)][-1])
            sys.exit(number)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
print(digest(model))
