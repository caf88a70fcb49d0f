"""Runs a command on the simulated GPU: python -m tests.support.simulated COMMAND...

The device gets a plain name and kernels that take some time, so diag goes the way that it goes on real hardware.
"""

import os
import sys

from diag.recording.simulator.environment import simulator_environment

NAME = "Test GPU"
ON_SIMULATOR = os.environ.get("DIAG_SIMULATOR_NAME") == NAME


def without_simulator(environment):
    ours = ("DIAG_SIMULATOR_", "LD_PRELOAD", "LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH")
    return {name: value for name, value in environment.items() if not name.startswith(ours)}


if __name__ == "__main__":
    disguise = {"DIAG_SIMULATOR_NAME": NAME, "DIAG_SIMULATOR_KERNEL_NS": "3000"}
    disguise["DIAG_SIMULATOR_FAULTS"] = "lost-kernels,graph-ids"  # as the CUPTI that comes with torch 2.14.1 has them
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | simulator_environment("2xa100") | disguise)
