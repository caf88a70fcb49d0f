"""Notices other processes on the GPU, which would disturb the timings."""

import os
import subprocess


def gpu_processes() -> list[tuple[str, str]]:
    """Each compute process's id and memory, on the visible GPUs. Empty where nvidia-smi is absent."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    command = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader"]
    try:
        done = subprocess.run(
            command + ([f"--id={visible}"] if visible else []), capture_output=True, text=True, timeout=10
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    rows = [line.partition(",") for line in done.stdout.splitlines()]
    return [(pid.strip(), memory.strip()) for pid, _, memory in rows if pid.strip().isdecimal()]


def other_processes_note(processes: list[tuple[str, str]]) -> str | None:
    if not processes:
        return None
    listed = ", ".join(f"{pid} ({memory})" for pid, memory in processes[:5])
    return f"Other processes were using this machine's GPUs when the run began, and may affect the timings: {listed}."
