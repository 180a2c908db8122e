"""Whether a run uses torch.compile."""

import functools
import warnings

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import Tensor

from toolkit.common.private_names import run_eagerly_what_does_not_compile
from toolkit.common.randomness import Noise


def compiles(accelerator: Accelerator) -> bool:
    """Whether `accelerator.prepare` compiles models, so that a recipe can compile its other functions too."""
    return bool(accelerator.state.dynamo_plugin.backend != DynamoBackend.NO)


@functools.cache
def compiler_works(device: torch.device) -> bool:
    """Whether a compiled miniature of a training step gives the eager values and gradient here. Warns if not."""
    weights = torch.linspace(-1, 1, 64, device=device).view(8, 8).requires_grad_()
    noise = Noise(torch.tensor([5, 2**62], device=device))
    try:
        with torch.enable_grad():
            results = [step(weights, noise) for step in (torch.compile(_miniature, fullgraph=True), _miniature)]
            ours, theirs = ((out, *torch.autograd.grad(out.sum(), weights)) for out in results)
        torch.testing.assert_close(ours, theirs, rtol=0.01, atol=0.01)  # within TF32's rounding
    except Exception as error:  # a compiler can fail in any way
        reason = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        warnings.warn(f"This run is not compiled, as torch.compile failed its self-check. {reason}", stacklevel=2)
        return False
    run_eagerly_what_does_not_compile()
    return True


def _miniature(weights: Tensor, noise: Noise) -> Tensor:
    """Keyed noise, a layer, and compositing along rays."""
    density = torch.nn.functional.softplus(noise.rand("points", 16, 8) @ weights) / 8
    return (density * (-density.cumsum(-1)).exp()).sum(-1)
