"""The one place where an `Accelerator` is built."""

import ctypes
import os
import platform
import warnings
from datetime import timedelta

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import set_seed

from toolkit.training.errors import InputError
from toolkit.training.randomness import derive_seed
from toolkit.training.settings import RunSettings


def make_accelerator(run: RunSettings) -> Accelerator:
    """Build the Accelerator, choose threads and kernels, and seed all processes alike. Call it first."""
    _refuse_untested_launches()
    cpu = _is_set("ACCELERATE_USE_CPU") or not torch.cuda.is_available()
    precision = run.precision or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision == "fp16" and cpu:
        warnings.warn("fp16 needs a GPU, so this run uses float32. A CPU can use bf16.", stacklevel=2)
        precision = "no"
    deterministic = cpu if run.deterministic is None else run.deterministic
    launched_processes = int(os.environ.get("WORLD_SIZE", 1))

    # Accelerate's state is process-wide, and would hand an earlier call's precision to this one.
    AcceleratorState._reset_state(reset_partial_state=launched_processes == 1)
    GradientState._reset_state()
    accelerator = Accelerator(
        cpu=cpu,  # without it, each CPU rank believes that it is the only one
        mixed_precision=precision,
        dynamo_backend="inductor" if run.compile else None,
        kwargs_handlers=[
            InitProcessGroupKwargs(timeout=timedelta(minutes=run.timeout_minutes)),
            # DDP regroups its buckets after the first step. From three ranks on, that changes the order of
            # summation, so a resumed run would drift. Searching for unused parameters keeps the buckets.
            DistributedDataParallelKwargs(find_unused_parameters=deterministic and launched_processes > 2),
        ],
    )
    accelerator.gradient_accumulation_steps = 1  # the launcher's environment beats the constructor
    if accelerator.num_processes != launched_processes:
        raise InputError(
            f"{launched_processes} processes were launched, but Accelerate joined {accelerator.num_processes}. "
            "Call make_accelerator before anything else builds an Accelerator or a PartialState."
        )

    # Launchers set OMP_NUM_THREADS=1, which would leave all cores but one idle.
    torch.set_num_threads(run.threads or _cores_per_process(launched_processes))
    _choose_kernels(deterministic, cpu)
    if cpu:
        _keep_freed_memory()
    set_seed(derive_seed(run.seed, "initial weights") % 2**32)
    return accelerator


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def _refuse_untested_launches() -> None:
    for name in ("FSDP", "DeepSpeed", "Megatron_LM"):
        if _is_set(f"ACCELERATE_USE_{name.upper()}"):
            raise InputError(f"{name} is not supported. Launch with --config_file accelerate_config.yaml.")
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "WORLD_SIZE" not in os.environ:
        raise InputError("srun started several tasks that would each train alone. Start one torchrun per node.")


def _cores_per_process(launched_processes: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", launched_processes)))


def _choose_kernels(deterministic: bool, cpu: bool) -> None:
    if deterministic and not cpu:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(deterministic)
    # Deterministic mode would otherwise write every torch.empty once more than needed.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = not deterministic
    torch.backends.cudnn.allow_tf32 = not deterministic
    torch.set_float32_matmul_precision("highest" if deterministic or cpu else "high")


def _keep_freed_memory() -> None:
    """glibc hands a step's freed tensors back to the system, and the next step page-faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**30)
        mallopt(most_mappings, 0)
