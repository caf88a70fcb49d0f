import os

import pytest
from hypothesis import settings

from diag.errors import DiagError
from diag.nsys_tool import NSYS_VARIABLE, Nsys
from tests.support.running import ROOT, missing

# Tests run side by side, and spinning OpenMP threads would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
os.environ["COLUMNS"] = "80"
if (ROOT / ".tools/nsys").exists():
    os.environ.setdefault(NSYS_VARIABLE, str((ROOT / ".tools/nsys").resolve()))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def nsys(tmp_path, monkeypatch):
    monkeypatch.setenv("DIAG_CACHE", str(tmp_path / "cache"))  # where the reports go
    try:
        return Nsys.find()
    except DiagError:
        missing("nsys is not installed; `make nsys` installs it")
