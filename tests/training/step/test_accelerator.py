import builtins
import io
import os
from pathlib import Path

import joblib
import pytest
import torch
from accelerate import Accelerator

from toolkit import InputError, RunSettings, compiles, make_accelerator


def test_a_cpu_run_takes_all_cores_whatever_the_launcher_set():
    make_accelerator(RunSettings(threads=1))
    assert torch.get_num_threads() == 1
    make_accelerator(RunSettings())
    assert torch.get_num_threads() == joblib.cpu_count()


def test_threads_keep_within_a_containers_cpu_quota(monkeypatch):
    quota, exists, real_open = "/sys/fs/cgroup/cpu.max", os.path.exists, open
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64)))
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota or exists(path))
    monkeypatch.setattr(
        builtins,
        "open",
        lambda path, *a, **k: io.StringIO("300000 100000") if path == quota else real_open(path, *a, **k),
    )
    monkeypatch.setattr(torch, "set_num_threads", (chosen := []).append)
    make_accelerator(RunSettings())
    assert chosen == [3]


@pytest.mark.parametrize("found_by", ["the driver", "its device file"])
def test_a_gpu_that_torch_cannot_use_is_named(found_by, monkeypatch, recwarn):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update it.")

    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(found_by == "the driver"))
    monkeypatch.setattr(Path, "glob", lambda *_: [Path("/dev/nvidia0")] * (found_by != "the driver"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    make_accelerator(RunSettings())
    assert not recwarn
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.warns(UserWarning, match=r"uses the CPU.*too old \(found version 11040\)"):
        make_accelerator(RunSettings())


def test_the_launchers_config_compiles_nothing(monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "INDUCTOR")
    with pytest.warns(UserWarning, match="run.compile=true"):
        assert type(make_accelerator(RunSettings()).prepare(torch.nn.Linear(1, 1))) is torch.nn.Linear


def test_precision_follows_the_launcher_unless_set_and_may_change_within_a_process(monkeypatch):
    def computes_in(**settings):
        with make_accelerator(RunSettings(**settings)).autocast():
            return (torch.ones(2, 2) @ torch.ones(2, 2)).dtype

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert computes_in() == torch.bfloat16
    assert computes_in(precision="no") == torch.float32
    with pytest.warns(UserWarning, match="fp16 needs a GPU"):
        assert computes_in(precision="fp16") == torch.float32


def test_the_launchers_accumulation_does_not_scale_gradients(monkeypatch):
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    weight = torch.ones((), requires_grad=True)
    make_accelerator(RunSettings()).backward(weight * 1)
    assert weight.grad == 1


def test_determinism_is_the_cpu_default():
    make_accelerator(RunSettings(deterministic=False))
    assert torch.backends.cudnn.benchmark and not torch.are_deterministic_algorithms_enabled()
    make_accelerator(RunSettings())
    assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("settings", "auto_compile", "works", "expected"),
    [
        ({}, True, True, True),
        ({}, True, False, False),
        ({}, False, True, False),
        ({"deterministic": True}, True, True, False),
    ],
)
def test_auto_compiles_on_a_gpu_that_passes_the_self_check(settings, auto_compile, works, expected, monkeypatch):
    monkeypatch.setattr("toolkit.training.step.accelerator.compiler_works", lambda device: works)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert not compiles(make_accelerator(RunSettings(compile="auto", deterministic=False)))
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setattr(
        "toolkit.training.step.accelerator.Accelerator", lambda cpu, **rest: Accelerator(cpu=True, **rest)
    )
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", iter([True, *[False] * 100]).__next__)
        accelerator = make_accelerator(RunSettings(compile="auto", **settings), auto_compile)
    assert compiles(accelerator) == hasattr(accelerator.prepare(torch.nn.Linear(1, 1)), "_orig_mod") == expected


def test_compile_wraps_prepared_models():
    assert hasattr(make_accelerator(RunSettings(compile=True)).prepare(torch.nn.Linear(1, 1)), "_orig_mod")


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("ACCELERATE_USE_FSDP", "true", "FSDP.*torchrun"),
        ("ACCELERATE_MIXED_PRECISION", "fp8", "fp8, which is not supported"),
        ("ACCELERATE_USE_DEEPSPEED", "true", "DeepSpeed"),
        ("SLURM_STEP_NUM_TASKS", "2", "srun"),
    ],
)
def test_untested_launches_are_refused_by_name(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=message):
        make_accelerator(RunSettings())


@pytest.mark.gpu
def test_a_gpu_uses_tf32_unless_deterministic():
    assert make_accelerator(RunSettings()).device.type == "cuda"
    assert torch.get_float32_matmul_precision() == "high"
    make_accelerator(RunSettings(deterministic=True))
    assert torch.get_float32_matmul_precision() == "highest"
