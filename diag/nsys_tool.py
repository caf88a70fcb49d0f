"""Finds and runs the nsys program."""

import glob
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from diag.errors import DiagError

NSYS_VARIABLE = "DIAG_NSYS"
_USUAL_PLACES = (
    "/usr/local/cuda*/bin/nsys",
    "/opt/nvidia/nsight-systems*/*/bin/nsys",
    "/opt/nvidia/nsight-compute/*/host/target-linux-*/nsys",
    "/usr/local/cuda*/nsight-systems*/bin/nsys",
    "{prefix}/nsight-*/host/target-linux-*/nsys",  # conda-forge's nsight-compute has it outside bin/
    "C:/Program Files/NVIDIA Corporation/Nsight Systems */target-windows-x64/nsys.exe",
)


@dataclass(frozen=True)
class Nsys:
    path: str

    @classmethod
    def find(cls, given: str | None = None) -> "Nsys":
        if given := given or os.environ.get(NSYS_VARIABLE):
            if not (found := shutil.which(given)):
                raise DiagError(f"nsys was not found at {given}.")
            return cls(os.path.abspath(found))
        if found := shutil.which("nsys"):
            return cls(os.path.abspath(found))
        for pattern in _USUAL_PLACES:
            prefix = glob.escape(os.environ.get("CONDA_PREFIX", sys.prefix))
            if installed := glob.glob(pattern.format(prefix=prefix)):
                return cls(max(installed, key=lambda path: [int(n) for n in re.findall(r"\d+", path)]))
        raise DiagError(
            "nsys was not found. Install Nsight Systems (https://developer.nvidia.com/nsight-systems), "
            f"then put it on PATH or name it with --nsys or {NSYS_VARIABLE}."
        )

    def _run(self, *arguments: str, folder: Path | None = None) -> "subprocess.CompletedProcess[str]":
        try:
            return subprocess.run(
                [self.path, *arguments],
                cwd=folder,
                capture_output=True,
                text=True,
                errors="replace",
                stdin=subprocess.DEVNULL,
            )
        except OSError as error:
            raise DiagError(f"{self.path} cannot be run: {error.strerror}.") from None

    def version(self) -> str:
        return self._run("--version").stdout.strip().rpartition(" ")[2]

    @cached_property
    def profile_flags(self) -> dict[str, str]:
        """Each flag of `nsys profile` in this version, long or short, with its long form."""
        answer = self._run("profile", "--help")
        flags: dict[str, str] = {}
        for short, long in re.findall(
            r"^\s*(?:\(\w+\) )?(?:(-\w), )?(--[\w-]+)", answer.stdout + answer.stderr, re.MULTILINE
        ):
            flags |= {long: long, short or long: long}
        if "--output" not in flags:
            raise DiagError(f"{self.path} does not seem to be nsys: its help lists no --output option.")
        return flags

    def export(self, report: Path, export: Path) -> None:
        # By name alone: versions differ in what they make of a % in the output's path.
        flags = ("--type=sqlite", "--force-overwrite=true", f"--output={export.name}")
        answer = self._run("export", *flags, str(report.resolve()), folder=export.parent)
        if answer.returncode or not export.exists():
            last_words = (answer.stderr.strip() or answer.stdout.strip()).splitlines()[-1:] or ["it gave no reason"]
            raise DiagError(
                f"nsys {self.version()} could not export it (a newer nsys may have made it): {last_words[0][:200]}"
            )
