"""What diag asks of libraries that bring settings of their own. Stand-ins replace those that need a real GPU."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

from diag.recording.options import Job, Options
from diag.recording.worker.stages import BackendRun
from tests.gpu.helpers import MLP

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def keep_settings(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr("diag.recording.worker.stages.require", lambda *_: None)
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    yield
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


def first_call(backend, **options):
    run = BackendRun(Job(name="run", target=str(MLP), backend=backend, options=Options(**options), scratch="."))
    with run.observers.stack:
        run.load()
        run.first_call()


@pytest.mark.parametrize(("tf32", "wanted"), [("on", True), ("off", False), (None, False)])
def test_tensorrt_and_onnx_runtime_follow_tf32(tf32, wanted, monkeypatch):
    given = {}

    def compile_engine(program, examples, **settings):
        given["tensorrt"] = not settings["disable_tf32"]
        return program.module()

    def open_session(file, settings, providers):
        given["onnxruntime"] = bool(providers[0][1]["use_tf32"])
        outputs = [torch.zeros(1).numpy()]
        return SimpleNamespace(get_providers=lambda: [providers[0][0]], get_inputs=list, run=lambda *_: outputs)

    settings = SimpleNamespace(add_session_config_entry=lambda *_: None)
    runtime = SimpleNamespace(SessionOptions=lambda: settings, InferenceSession=open_session)
    runtime.__spec__ = ModuleSpec("onnxruntime", None)  # Dynamo looks for it when it is first imported
    monkeypatch.setitem(sys.modules, "torch_tensorrt", SimpleNamespace(dynamo=SimpleNamespace(compile=compile_engine)))
    monkeypatch.setitem(sys.modules, "onnxruntime", runtime)
    monkeypatch.setattr("torch.onnx.export", lambda *args, **kwargs: None)
    for backend in ("tensorrt", "onnxruntime"):
        first_call(backend, tf32=tf32)
    assert given == {"tensorrt": wanted, "onnxruntime": wanted}


def test_quantising_changes_no_setting_of_inductors_or_of_precision():
    from torch._inductor import config

    pytest.importorskip("torchao")
    before = config.coordinate_descent_tuning, torch.backends.cuda.matmul.allow_tf32
    first_call("int8")
    assert (config.coordinate_descent_tuning, torch.backends.cuda.matmul.allow_tf32) == before
