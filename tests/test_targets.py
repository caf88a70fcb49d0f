"""Every form of target file, loaded as a worker loads it."""

import sys

import pytest
import torch

from diag import DiagError
from diag.recording.backend_names import parse_backend
from diag.recording.options import MAX_CYCLE, Options
from diag.recording.targets import load_target
from diag.recording.worker.loop import Loop
from tests.support.running import write

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def own_import_state(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))


def load(code, name="target.py", **options):
    return load_target(str(write(name, "import torch\n" + code)), Options(**options), CPU)


def result(workload, steps=1):
    loop = Loop(workload, CPU, sync_each_step=False, mark_step=False)
    loop.run(steps)
    return loop.result


@pytest.mark.parametrize("inputs", ["x", "(x,)", "[x]", "{'input': x}"])
def test_inputs_are_a_tensor_tuple_list_or_dict(inputs):
    code = f"x = torch.ones(2, 3)\ndef get_model(): return torch.nn.Linear(3, 5)\ndef get_inputs(): return {inputs}"
    output = result(load(code))
    assert (output.shape, output.requires_grad) == ((2, 5), False)


def test_kernelbenchs_form():
    code = "class Model(torch.nn.Linear): pass\nget_init_inputs = lambda: [3, 7]\nget_inputs = lambda: [torch.ones(3)]"
    assert result(load(code)).shape == (7,)


def test_a_generator_is_cycled_up_to_the_cap():
    code = "import itertools\nmodel = abs\ndef get_inputs(): return map(torch.tensor, itertools.count())"
    assert result(load(code), steps=MAX_CYCLE + 3) == 2


def test_settings_are_passed_where_they_are_taken_and_applied_where_not():
    code = (
        "model = torch.nn.Linear(4, 1)\ndef get_inputs(batch_size, seq_len): return torch.ones(batch_size, seq_len, 4)"
    )
    output = result(load(code, batch_size=2, seq_len=3, dtype="bfloat16"))
    assert (output.shape, output.dtype) == ((2, 3, 1), torch.bfloat16)


def test_with_step_the_user_owns_the_modes():
    workload = load("model = torch.nn.Linear(1, 1)\ninputs = torch.ones(1)\ndef step(model, x): return model(x)")
    assert result(workload).requires_grad
    assert workload.model.training


def test_training_changes_the_weights():
    workload = load("model = torch.nn.Linear(1, 1)\ninputs = torch.ones(1)", task="train")
    before = workload.model.weight.item()
    result(workload)
    assert workload.model.weight.item() != before


def test_weights_and_inputs_follow_the_seed():
    code = "model = torch.nn.Linear(4, 1)\ninputs = torch.randn(4)"
    assert result(load(code)) == result(load(code)) != result(load(code, seed=1))


def test_neighbours_and_packages_import():
    write("my models/a_neighbour.py", "WIDTH = 3")
    assert result(load("from a_neighbour import WIDTH\nmodel, inputs = abs, WIDTH", "my models/the-model.py")) == 3
    write("a_package/__init__.py", ""), write("a_package/sizes.py", "WIDTH = 4")
    assert result(load("from .sizes import WIDTH\nmodel, inputs = abs, WIDTH", "a_package/model.py")) == 4


@pytest.mark.parametrize(
    ("code", "options", "message"),
    [
        ("inputs = 1", {}, "defines no model"),
        ("model = abs", {}, "defines no inputs"),
        ("model, inputs = 'gpt2', 1", {}, "must be an nn.Module or a callable"),
        ("model, inputs = abs, 1", {"batch_size": 8}, "--batch-size would change nothing"),
        ("model, inputs = abs, 1", {"task": "train"}, "needs an nn.Module"),
    ],
)
def test_what_a_file_lacks_is_named(code, options, message):
    with pytest.raises(DiagError, match=message):
        load(code, **options)


@pytest.mark.parametrize(
    ("spec", "stages"),
    [
        ("own.py:change+compile", ["own.py:change", "compile"]),
        ("compile:eager+own.py:change", ["own.py:change", "compile:eager"]),
        ("own.py:change+own.py:other", ["own.py:change", "own.py:other"]),
        ("c++/own.py:change", ["c++/own.py:change"]),
    ],
)
def test_a_backend_of_ones_own_joins_with_others(spec, stages):
    write("own.py", ""), write("c++/own.py", "")
    assert [name for name, _ in parse_backend(spec)] == stages


@pytest.mark.parametrize(("image_size", "side"), [(None, 48), (64, 64)])
def test_a_vision_model_takes_its_processors_size_unless_given_one(image_size, side):
    import transformers

    transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1]).save_pretrained("model")
    write("model/preprocessor_config.json", '{"size": {"shortest_edge": 56}, "crop_size": {"height": 48, "width": 48}}')
    workload = load_target("hf:model", Options(random_weights=True, image_size=image_size), torch.device("cpu"))
    assert workload.inputs[0]["pixel_values"].shape[-1] == side
