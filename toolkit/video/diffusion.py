"""The noise schedule, the training target, the solvers and guidance. B samples."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from toolkit.common.errors import import_extra
from toolkit.common.randomness import Noise
from toolkit.video.settings import TIMESTEPS, DiffusionSettings, SolverSettings


class Noised(NamedTuple):
    values: Tensor
    timesteps: Tensor
    target: Tensor
    """What the network should predict."""


class Diffusion(nn.Module):
    """It has no state: the schedule comes from the settings, so that loading weights cannot change it."""

    signal_shares: Tensor  # (1000,) the variance that is left of the clean sample

    def __init__(self, settings: DiffusionSettings) -> None:
        super().__init__()
        self.settings = settings
        first, last = settings.betas
        betas = torch.linspace(first**0.5, last**0.5, TIMESTEPS, dtype=torch.float64).square()
        self.register_buffer("signal_shares", (1 - betas).cumprod(0).float(), persistent=False)

    def add_noise(self, clean: Tensor, noise: Noise, uniform: bool = False) -> Noised:
        """Each (C, h, w) map in (B, ..., C, h, w) gets its own timestep. `uniform` overrides the settings' draw."""
        draws = noise.rand("timestep", *clean.shape[1:-3])
        timesteps = (TIMESTEPS * (draws if uniform or self.settings.timesteps == "uniform" else draws.sqrt())).long()
        timesteps = timesteps.clamp(max=TIMESTEPS - 1)  # a square root can round up to 1
        (signal, spread), epsilon = self._weights(timesteps), noise.randn("diffusion", *clean.shape[1:])
        target = epsilon if self.settings.prediction == "noise" else signal * epsilon - spread * clean
        return Noised(signal * clean + spread * epsilon, timesteps, target)

    def clean_estimate(self, noisy: Tensor, timesteps: Tensor, predicted: Tensor) -> Tensor:
        signal, spread = self._weights(timesteps)
        if self.settings.prediction == "noise":
            return (noisy - spread * predicted) / signal
        return signal * noisy - spread * predicted

    @torch.no_grad()
    def sample(
        self, predict: Callable[[Tensor, Tensor], Tensor], draw: Callable[[str], Tensor], settings: SolverSettings
    ) -> Tensor:
        """`predict` takes the noisy values and a scalar timestep. `draw` gives standard normal noise for a name."""
        values, timesteps = draw("start"), solver_timesteps(settings)
        on_device = torch.tensor(timesteps, device=values.device)
        if settings.solver == "dpm":
            solver = import_extra("diffusers", "video").DPMSolverMultistepScheduler(
                beta_start=self.settings.betas[0],
                beta_end=self.settings.betas[1],
                beta_schedule="scaled_linear",
                prediction_type="sample",
            )
            solver.set_timesteps(timesteps=timesteps)
            solver.set_begin_index(0)
        for index, timestep in enumerate(on_device):
            clean = self.clean_estimate(values, timestep, predict(values, timestep).float())
            if index == len(timesteps) - 1:
                break
            if settings.solver == "dpm":
                values = solver.step(clean, timesteps[index], values).prev_sample
                continue
            # diffusers' DDIM takes the next timestep to be 1000 // steps away, which holds only if that divides; and
            # its DDPM draws from a generator, which would tie a clip to its batch. DDPM is DDIM with all the variance.
            now, then = self.signal_shares[timesteps[index]], self.signal_shares[timesteps[index + 1]]
            variance = (1 - then) / (1 - now) * (1 - now / then) * (settings.solver == "ddpm")
            epsilon = (values - now.sqrt() * clean) / (1 - now).sqrt()
            values = then.sqrt() * clean + (1 - then - variance).sqrt() * epsilon
            if settings.solver == "ddpm":
                values = values + variance.sqrt() * draw(f"step {index}")
        return clean

    def _weights(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        shares = self.signal_shares.take(timesteps)[..., None, None, None]
        return shares.sqrt(), (1 - shares).sqrt()


def solver_timesteps(settings: SolverSettings) -> list[int]:
    """Exactly `steps` different timesteps, descending. Whole-number arithmetic cannot add one or leave the range."""
    count = settings.steps
    if settings.spacing == "trailing":
        return [TIMESTEPS * index // count - 1 for index in range(count, 0, -1)]
    return [TIMESTEPS * index // count + (count < TIMESTEPS) for index in reversed(range(count))]


def guided_frames(full: Tensor, no_code: Tensor, neither: Tensor, video_scale: float, text_scale: float) -> Tensor:
    """From the predictions with the condition and the code, with the condition alone, and with neither."""
    return neither + video_scale * (full - no_code) + text_scale * (full - neither)
