"""The one place where an `Accelerator` is built."""

import ctypes
import os
import platform
import warnings
from datetime import timedelta
from pathlib import Path

import joblib
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import DynamoBackend, set_seed

from toolkit.common.errors import InputError
from toolkit.common.idle_threads import yield_to_other_programs
from toolkit.common.private_names import reset_accelerate_state
from toolkit.common.randomness import derive_seed
from toolkit.common.warning_log import warning_log
from toolkit.training.settings import RunSettings
from toolkit.training.step.compilation import compiler_works


def make_accelerator(run: RunSettings, auto_compile: bool = True) -> Accelerator:
    """Build the Accelerator, choose threads and kernels, and seed all processes alike. Call it first.

    Without `auto_compile`, run.compile=auto compiles nothing, which spares a verb the self-check.
    """
    warning_log.start()
    _refuse_untested_launches()
    cpu = _is_set("ACCELERATE_USE_CPU") or not torch.cuda.is_available()
    precision = run.precision or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision not in ("no", "bf16", "fp16"):
        raise InputError(f"The launcher asks for {precision}, which is not supported. Set run.precision=bf16.")
    if cpu and not _is_set("ACCELERATE_USE_CPU") and (cause := _why_the_gpu_is_unusable()):
        advice = "Install a PyTorch that suits the driver, or set ACCELERATE_USE_CPU=true."
        warnings.warn(f"This run uses the CPU, as PyTorch cannot use the GPU: {cause}. {advice}", stacklevel=2)
    if run.compile is not True and (backend := os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no")).lower() != "no":
        warnings.warn(f"The launcher's dynamo backend {backend} is not used. run.compile=true compiles.", stacklevel=2)
    if precision == "fp16" and cpu:
        warnings.warn("fp16 needs a GPU, so this run uses float32. A CPU can use bf16.", stacklevel=2)
        precision = "no"
    deterministic = cpu if run.deterministic is None else run.deterministic
    launched_processes = int(os.environ.get("WORLD_SIZE", 1))
    if (find_unused := run.find_unused_parameters) is None:
        # DDP regroups its buckets after the first step. From three ranks on, that changes the order of summation, so
        # a resumed run would drift. The search keeps the buckets, but takes time and forbids reentrant checkpointing.
        find_unused = deterministic and launched_processes > 2

    # Accelerate's state is process-wide, and would hand an earlier call's precision to this one.
    reset_accelerate_state(keep_process_group=launched_processes > 1)
    accelerator = Accelerator(
        cpu=cpu,  # without it, each CPU rank believes that it is the only one
        mixed_precision=precision,
        dynamo_backend="inductor" if run.compile is True else "no",  # None would leave it to the launcher's config
        kwargs_handlers=[
            InitProcessGroupKwargs(timeout=timedelta(minutes=run.timeout_minutes)),
            DistributedDataParallelKwargs(find_unused_parameters=find_unused),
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
    yield_to_other_programs()
    _choose_kernels(deterministic, cpu, run.compile is True)
    if run.compile == "auto" and auto_compile and not (cpu or deterministic) and compiler_works(accelerator.device):
        accelerator.state.dynamo_plugin.backend = DynamoBackend.INDUCTOR
    if cpu:
        _keep_freed_memory()
    set_seed(derive_seed(run.seed, "initial weights") % 2**32)
    return accelerator


def explain_ddp_error(error: BaseException) -> InputError | None:
    """DDP's own messages name an argument that a recipe does not pass."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    if "Expected to have finished reduction in the prior iteration" in text:
        return InputError(
            "Some trainable parameters got no gradient, so DDP could not average a step over the processes. Set "
            "run.find_unused_parameters=true, or freeze them before accelerator.prepare. If that is set, make each "
            "output of the prepared model enter the loss, and evaluate under torch.no_grad()."
        )
    if "Expected to mark a variable ready only once" in text:
        return InputError(
            "DDP met a parameter twice in one backward pass, as with reentrant gradient checkpointing or a parameter "
            "that is used outside forward. Set run.find_unused_parameters=false. If that is set, or some parameters "
            "get no gradient, pass use_reentrant=False to checkpoint."
        )
    return None


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def _refuse_untested_launches() -> None:
    for name in ("FSDP", "DeepSpeed", "Megatron_LM", "parallelism_config"):
        if _is_set(f"ACCELERATE_USE_{name.upper()}"):
            raise InputError(
                f"{name} is not supported, and the launcher's options or its default config turn it on. "
                "Start the recipe with python, or on N GPUs with torchrun --standalone --nproc-per-node=N."
            )
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "WORLD_SIZE" not in os.environ:
        raise InputError("srun started several tasks that would each train alone. Start one torchrun per node.")


def _why_the_gpu_is_unusable() -> str | None:
    """None if the machine has no NVIDIA GPU, or if they were all hidden on purpose."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    if hidden or not (torch.cuda.device_count() or any(Path("/dev").glob("nvidia[0-9]*"))):
        return None
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return str(error).partition(". ")[0].strip().removesuffix(".")
    return "it reports no CUDA device"


def _cores_per_process(launched_processes: int) -> int:
    cores = joblib.cpu_count()  # within the affinity mask and a container's CPU quota
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", launched_processes)))


def _choose_kernels(deterministic: bool, cpu: bool, compiles: bool) -> None:
    if deterministic and not cpu:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.set_deterministic_debug_mode("error" if deterministic else "default")
    if compiles:  # this tells the compiler too, which takes a second to import
        torch.use_deterministic_algorithms(deterministic)
    # Deterministic mode would otherwise write every torch.empty once more than needed.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = not deterministic
    torch.backends.cudnn.allow_tf32 = not deterministic
    torch.set_float32_matmul_precision("highest" if deterministic or cpu else "high")


def _keep_freed_memory() -> None:
    """glibc hands a step's freed tensors back to the system, and the next step page-faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, max_mappings = -1, -4  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**30)
        mallopt(max_mappings, 0)
