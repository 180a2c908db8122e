import shutil

import pytest
import torch

from toolkit.training.step.compilation import compiler_works

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def unchecked():
    compiler_works.cache_clear()
    with torch._dynamo.config.patch(suppress_errors=False):
        yield
    compiler_works.cache_clear()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_a_working_compiler_passes_and_what_it_later_cannot_compile_runs_eagerly(device):
    def failing(graph, inputs):
        raise RuntimeError("out of registers")

    assert compiler_works(torch.device(device))
    assert torch.compile(lambda x: x + 1, backend=failing)(torch.ones(())) == 2


def missing(step):
    def compiled(weights, noise):
        raise RuntimeError("Failed to find C compiler.\nA long trace")

    return compiled


def wrong_values(step):
    return lambda weights, noise: step(weights, noise) + 0.1


def wrong_gradient(step):
    return lambda weights, noise: step(2 * weights - weights.detach(), noise)


@pytest.mark.parametrize("compiler", [missing, wrong_values, wrong_gradient])
def test_a_broken_compiler_gets_a_warning_of_one_line(compiler, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda step, fullgraph: compiler(step))
    with pytest.warns(UserWarning, match=r"^This run is not compiled.*(compiler\.|close!)\Z"):
        assert not compiler_works(CPU)
