import weakref

import torch

for _ in range(45):
    model = torch.nn.Linear(4, 4)
    output = model(torch.ones(4))
    alive = weakref.ref(model), weakref.ref(output)
    del model, output
    print([each() is None for each in alive])
