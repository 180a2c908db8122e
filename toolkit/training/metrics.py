"""Values that a step logs: held on the device, and read once per logging interval."""

import resource
import sys
from collections import defaultdict

import torch
from accelerate import Accelerator
from torch import Tensor


class PendingMeans:
    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._values: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._steps: defaultdict[str, list[int]] = defaultdict(list)

    def add(self, step: int, name: str, value: Tensor | float) -> None:
        self._values[name].append(value.detach() if isinstance(value, Tensor) else torch.tensor(float(value)))
        self._steps[name].append(step)

    def read(self) -> dict[str, float]:
        """The means over steps, microbatches and processes. All processes raise if a value is not finite."""
        if not self._values:
            return {}
        names = list(self._values)
        device = self._accelerator.device
        series = [torch.stack(self._values[name]).float().flatten().to(device) for name in names]
        shared = self._accelerator.reduce(torch.cat(series), "mean").cpu()
        means, faults = {}, defaultdict(list)
        for name, values in zip(names, shared.split([len(values) for values in series]), strict=True):
            means[name] = values.double().mean().item()
            if not (finite := values.isfinite()).all():
                first = int(finite.byte().argmin()) * len(self._steps[name]) // len(values)
                faults[self._steps[name][first]].append(name)
        self._values.clear()
        self._steps.clear()
        if faults:
            step = min(faults)
            raise FloatingPointError(
                f"Not finite in step {step + 1}: {', '.join(faults[step])}. The checkpoints are unharmed; "
                "resume with run.precision=no, or with a lower learning rate and run.allow_changes=true."
            )
        return means


def peak_memory(device: torch.device) -> dict[str, float]:
    """This process's peaks, in GB."""
    unit = 1 if sys.platform == "darwin" else 1024
    peaks = {"peak_memory_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9}
    if device.type == "cuda":
        peaks["peak_gpu_memory_gb"] = torch.cuda.max_memory_allocated(device) / 1e9
    return peaks
