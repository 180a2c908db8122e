"""What every training loop calls. Domain packages, such as `toolkit.surface`, are imported by name."""

from toolkit.common.errors import InputError
from toolkit.common.fingerprints import fingerprint_files
from toolkit.common.randomness import Noise
from toolkit.common.results import check_out, writing_result
from toolkit.common.sharing import share_work
from toolkit.training.checkpoints.adapters import save_adapter
from toolkit.training.checkpoints.weights import load_trained, trained_facts
from toolkit.training.config.command_line import main
from toolkit.training.config.layers import load_config, resumed_facts
from toolkit.training.report.comparison import Comparison, compare_runs
from toolkit.training.report.scores import keep_scores
from toolkit.training.run.run import Run
from toolkit.training.run.trained_run import TrainedRun, load_run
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
from toolkit.training.step.accelerator import make_accelerator
from toolkit.training.step.compilation import compiles
from toolkit.training.step.ema import EMA
from toolkit.training.step.loader import StepLoader
from toolkit.training.step.loading.batches import Batch
from toolkit.training.step.loading.streams import Stream
from toolkit.training.step.norms import average_norm_statistics
from toolkit.training.step.schedules import Weight, exponential_decay, ramp, scale_lr, stepped_decay, warmup_cosine
from toolkit.training.step.update import guarded_step, masked_mean
from toolkit.training.step.validation import validate

__all__ = [
    "EMA",
    "AbsolutePath",
    "Adjustable",
    "Batch",
    "Comparison",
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
    "Stream",
    "TrainedRun",
    "Weight",
    "average_norm_statistics",
    "check_out",
    "compare_runs",
    "compiles",
    "exponential_decay",
    "fingerprint_files",
    "guarded_step",
    "keep_scores",
    "load_config",
    "load_run",
    "load_trained",
    "main",
    "make_accelerator",
    "masked_mean",
    "ramp",
    "resumed_facts",
    "save_adapter",
    "scale_lr",
    "share_work",
    "stepped_decay",
    "trained_facts",
    "validate",
    "warmup_cosine",
    "writing_result",
]
