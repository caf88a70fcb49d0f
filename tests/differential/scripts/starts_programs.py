"""Only the last child runs a model. Each sees the environment that it was given, and the user's own sitecustomize."""

import os
import subprocess
import sys
import traceback

HERE = os.path.dirname(__file__)
SHOW = "import os, sys; print(sorted(os.environ.items()), sys.path, getattr(sys, 'customised', None), flush=True)"
TRAIN = "from training import *; m, o = build(); [step(m, o) for _ in range(STEPS)]; print(digest(m))"

subprocess.run([sys.executable, "-c", SHOW], check=True)
subprocess.run([sys.executable, "-c", SHOW], env={"ONLY": "this"}, check=True)
subprocess.run([sys.executable, "-c", SHOW], env={"PYTHONPATH": ""}, close_fds=False, check=True)
for path in ("src:$PYTHONPATH", "${PYTHONPATH:-src}", "src${PYTHONPATH:+:$PYTHONPATH}"):
    subprocess.run(f'PYTHONPATH={path} {sys.executable} -c "{SHOW}"', shell=True, env={}, check=True)
os.environ["PYTHONPATH"] = HERE
os.system(f'{sys.executable} -c "{SHOW}"')
for start in (lambda: subprocess.run(["no-such-program"], env={}), lambda: os.execve("no-such-program", ["x"], {})):
    try:
        start()
    except OSError:
        traceback.print_exc()
subprocess.run(f'PYTHONPATH={HERE} {sys.executable} -c "{TRAIN}"; true', shell=True, env=dict(os.environ), check=True)
