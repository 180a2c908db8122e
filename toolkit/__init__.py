"""What every training loop calls. Domain packages, such as `toolkit.surface`, are imported by name."""

from toolkit.training.accelerator import make_accelerator
from toolkit.training.command_line import main
from toolkit.training.config_files import load_config, resumed_facts
from toolkit.training.ema import EMA
from toolkit.training.errors import InputError
from toolkit.training.fingerprints import fingerprint_files
from toolkit.training.loader import Batch, StepLoader
from toolkit.training.norms import average_norm_statistics
from toolkit.training.randomness import Noise
from toolkit.training.results import check_out, writing_result
from toolkit.training.run import Run
from toolkit.training.schedules import Weight, exponential_decay, ramp, scale_lr, stepped_decay, warmup_cosine
from toolkit.training.settings import (
    AbsolutePath,
    Adjustable,
    EpochConfig,
    OneOrMore,
    PerCommand,
    RecipeConfig,
    RunSettings,
    Settings,
    Size,
)
from toolkit.training.sharing import share_work
from toolkit.training.trained_run import TrainedRun, load_run
from toolkit.training.update import guarded_step, masked_mean
from toolkit.training.weights import load_trained, trained_facts

__all__ = [
    "EMA",
    "AbsolutePath",
    "Adjustable",
    "Batch",
    "EpochConfig",
    "InputError",
    "Noise",
    "OneOrMore",
    "PerCommand",
    "RecipeConfig",
    "Run",
    "RunSettings",
    "Settings",
    "Size",
    "StepLoader",
    "TrainedRun",
    "Weight",
    "average_norm_statistics",
    "check_out",
    "exponential_decay",
    "fingerprint_files",
    "guarded_step",
    "load_config",
    "load_run",
    "load_trained",
    "main",
    "make_accelerator",
    "masked_mean",
    "ramp",
    "resumed_facts",
    "scale_lr",
    "share_work",
    "stepped_decay",
    "trained_facts",
    "warmup_cosine",
    "writing_result",
]
