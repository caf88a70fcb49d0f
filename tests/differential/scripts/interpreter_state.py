import gc
import os
import signal
import sys
import warnings

print(sorted(globals()), __spec__, __file__, sys.argv, sys.orig_argv, sys.path, sys.flags, "torch" in sys.modules)
print(sorted(os.environ.items()), sorted(os.listdir("/proc/self/fd")), sys.stdin.read())

import torch  # noqa: E402

model = torch.nn.Linear(4, 4)
for _ in range(40):
    model(torch.ones(4))
    print(gc.isenabled(), gc.get_threshold(), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))
print(
    sorted(os.environ.items()),
    sys.gettrace(),
    sys.getprofile(),
    gc.callbacks,
    sum(not type(finder).__module__.startswith("diag.") for finder in sys.meta_path),  # diag's wait for Dynamo
    len(warnings.filters),
)
print("torch._dynamo" in sys.modules, sorted(vars(model)), type(vars(torch.nn.Module)["_call_impl"]))
