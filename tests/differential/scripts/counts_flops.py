from torch.utils.flop_counter import FlopCounterMode
from training import STEPS, build, step

model, optimizer = build()
with FlopCounterMode(display=False) as counter:
    for _ in range(STEPS):
        step(model, optimizer)
print(counter.get_total_flops())
