"""Sweeps on a real Slurm of one node, which the test starts on 127.0.0.1."""

import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

import diag
from tests.support.running import DIAG, cli_json, missing, wait_until, write

pytestmark = pytest.mark.slow
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
KillWait=2
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=node Default=YES State=UP
"""
FAILS_ONCE = """
import os, subprocess, time, torch
def get_model():
    return torch.nn.Linear(4, 4)
def get_inputs(batch_size):
    if batch_size == 2 and not os.path.exists("cancelled"):
        open("cancelled", "w").close()
        subprocess.run(["scancel", "--signal=KILL", os.environ["SLURM_JOB_ID"]])
        time.sleep(60)
    return torch.randn(batch_size, 4)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    if not (shutil.which("slurmctld") and os.geteuid() == 0):
        missing("Slurm is not installed, or this is not root")
    folder, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().partition(".")[0]
    config = CONFIG.format(host=host, ports=(free_port(), free_port()), folder=folder)
    monkeypatch.setenv("SLURM_CONF", str(write(folder / "slurm.conf", config)))
    write(folder / "cgroup.conf", "CgroupPlugin=cgroup/v1\n")
    daemons = [subprocess.Popen(command) for command in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "node"])]
    try:
        wait_until(lambda: b"idle" in subprocess.run(["sinfo", "-h"], capture_output=True).stdout, 30)
        yield
    finally:
        for daemon in daemons:
            daemon.terminate()
            daemon.wait()


def test_a_killed_cell_loses_nothing_else_and_the_same_command_resumes(slurm):
    command = ("sweep", write("m.py", FAILS_ONCE), "--executor", "slurm", "--batch-size", "1,2", "--rounds", "2")
    first = cli_json(*command, "--csv", "rows.csv", status=3)["sweep"]["cells"]
    assert [(cell["status"], cell["host"]) for cell in first] == [("ok", socket.gethostname()), ("failed", None)]
    again = cli_json(*command, "--csv", "rows.csv")["sweep"]["cells"]
    assert (again[0]["step_us"], again[1]["status"]) == (first[0]["step_us"], "ok")
    assert len(Path("rows.csv").read_text().splitlines()) == 3


def queued():
    return subprocess.check_output(["squeue", "--noheader", "--format=%P %l"], text=True).splitlines()


def test_options_reach_the_jobs_and_ctrl_c_cancels_them(slurm):
    model = write("m.py", "import time\nopen('began', 'w')\ntime.sleep(300)")
    options = ("--executor", "slurm", "--batch-size", "1,2", "--partition", "main", "--time", "7")
    with subprocess.Popen(
        [*DIAG, "sweep", model, *options], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        wait_until(Path("began").exists)
        assert queued() == ["main 7:00"] * 2
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    wait_until(lambda: not queued(), 60)


def test_under_srun_each_task_knows_its_rank(slurm):
    script = write("loop.py", "import torch\nmodel = torch.nn.Linear(4, 4)\nfor _ in range(40): model(torch.ones(4))")
    subprocess.run(["srun", "--ntasks=2", *DIAG, "run", script], check=True, timeout=200)
    (folder,) = Path("diag-runs").glob("loop-*")
    assert [(run.rank, run.status) for run in diag.analyze(folder).runs] == [(0, "ok"), (1, "ok")]
