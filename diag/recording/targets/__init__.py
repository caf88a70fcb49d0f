"""Turns a target into a Workload."""

import torch

from diag.recording.options import DIFFUSERS_PREFIX, HF_PREFIX, PICKLE_PREFIX, Options
from diag.recording.targets.workload import Workload, seed_everything


def load_target(target: str, options: Options, device: torch.device) -> Workload:
    seed_everything(options.seed)
    name = target.partition(":")[2]
    if target.startswith(HF_PREFIX):
        from diag.recording.targets.hub_model import load_model

        return load_model(name, options, device)
    if target.startswith(DIFFUSERS_PREFIX):
        from diag.recording.targets.pipeline import load_pipeline

        return load_pipeline(name, options, device)
    from diag.recording.targets.file import load_file, load_pickle

    return (
        load_pickle(name, options, device) if target.startswith(PICKLE_PREFIX) else load_file(target, options, device)
    )
