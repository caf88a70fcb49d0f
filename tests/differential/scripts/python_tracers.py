import collections
import cProfile
import pstats
import sys

from training import STEPS, build, step

model, optimizer = build()
lines = collections.Counter()


def count_lines(frame, event, value):
    lines[frame.f_lineno] += frame.f_code is step.__code__
    return count_lines if frame.f_code is step.__code__ else None


sys.settrace(count_lines)
with cProfile.Profile() as profiler:
    for _ in range(STEPS):
        step(model, optimizer)
print(sorted((+lines).items()), sys.gettrace() is count_lines)
print([row[0] for (file, _, name), row in pstats.Stats(profiler).stats.items() if file == step.__code__.co_filename])
sys.settrace(None)
