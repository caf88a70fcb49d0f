import weakref

import torch

for _ in range(14):
    model = torch.nn.Linear(4, 4)
    for _ in range(3):
        output = model(torch.ones(4))
    alive = weakref.ref(model), weakref.ref(output)
    del model, output
    print([each() is None for each in alive])
