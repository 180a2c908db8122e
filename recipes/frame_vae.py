"""An autoencoder of single frames, for video_decoder.py where no pretrained one suits.

With no arguments it learns generated clips of moving discs.
"""

from typing import Annotated, Any, ClassVar

import torch
from accelerate import Accelerator
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

import toolkit
from toolkit import Adjustable, EpochConfig, InputError, Noise, Run, Settings, video
from toolkit.video import ClipData, ClipSamples


class FrameSettings(Settings):
    size: toolkit.Size = (32, 32)
    """Frame size, as [height, width] or one side. Frames are centre-cropped to that aspect ratio and resized."""
    fps: Annotated[PositiveFloat, Field(le=240)] = 8
    """Frames to take from each second of video."""


class Config(EpochConfig):
    default_steps: ClassVar[int] = 1200
    batch_size: PositiveInt = 8
    data: video.DataSettings = video.DataSettings()
    clip: FrameSettings = FrameSettings()
    widths: video.Widths = (16, 32, 32)
    """Channels at each level of the VAE. Each level after the first halves the resolution."""
    depth: PositiveInt = 1
    """Residual blocks at each level of the VAE."""
    latent_channels: PositiveInt = 4
    """Channels of a latent."""
    middle_attention: bool = False
    """Add self-attention to the VAE's middle blocks, as in Stable Diffusion's."""
    kl_weight: NonNegativeFloat = 1e-6
    """Weight of the KL divergence from N(0, I), summed over a latent. The pixels' mean squared error has weight 1."""
    swap_colors: Annotated[float, Field(ge=0, le=1)] = 0.3
    """Probability of permuting a frame's colour channels, so that a small data set does not narrow the palette."""
    optimizer: video.OptimizerSettings = video.OptimizerSettings()
    eval_every: Adjustable[PositiveInt | None] = 500
    """Steps between evaluations. The last step has one in any case."""
    monitor: Adjustable[video.MonitorSettings] = video.MonitorSettings(clips=256, previews=16)


class Autoencoder(nn.Module):
    """Wraps `AutoencoderKL`, whose own forward samples from a torch.Generator and does not return the posterior."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, frames: Tensor, noise: Noise | None = None) -> tuple[Tensor, Tensor]:
        """The reconstructions, and the (B,) KL divergences ½ Σ (μ² + σ² − 1 − log σ²). Without `noise`, decodes μ."""
        posterior = self.vae.encode(frames).latent_dist
        mean, log_variance = posterior.mean.float(), posterior.logvar.float()
        latents = mean + (log_variance / 2).exp() * noise.randn("latent", *mean.shape[1:]) if noise else mean
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum((1, 2, 3)) / 2
        return self.vae.decode(latents).sample, divergence


def build_model(cfg: Config) -> Autoencoder:
    if any(side % (unit := 2 ** (len(cfg.widths) - 1)) for side in cfg.clip.size):
        raise InputError(f"{len(cfg.widths)} levels need sides that are multiples of {unit}. Change clip.size.")
    vae = video.diffusers_class("AutoencoderKL")(
        down_block_types=["DownEncoderBlock2D"] * len(cfg.widths),
        up_block_types=["UpDecoderBlock2D"] * len(cfg.widths),
        block_out_channels=cfg.widths,
        layers_per_block=cfg.depth,
        latent_channels=cfg.latent_channels,
        norm_num_groups=video.norm_groups(*cfg.widths),
        mid_block_add_attention=cfg.middle_attention,
    )
    return Autoencoder(vae)


def swap_colors(frames: Tensor, noise: Noise, chance: float) -> Tensor:
    swapped = frames.take_along_dim(noise.rand("colours", 3, 1, 1).argsort(dim=1, stable=True), 1)
    return torch.where(noise.rand("swap", 1, 1, 1) < chance, swapped, frames)


@torch.no_grad()
def review(run: Run, model: Autoencoder, data: ClipData, cfg: Config, accelerator: Accelerator) -> None:
    def restore(samples: ClipSamples) -> Tensor:
        return model(samples.frames[:, 0])[0].clamp(-1, 1)

    clips = data.val or data.train
    if cfg.monitor.previews and accelerator.is_main_process:
        shown = clips.read(clips.places(cfg.monitor.previews), accelerator.device)
        video.save_sheet(run.preview_path, [("true", shown.frames[:, 0]), ("restored", restore(shown))])
        run.show(run.preview_path)
    if data.val:
        batches = data.val.batches(cfg.monitor.clips, 16, accelerator)
        errors = ({"error": (restore(each) - each.frames[:, 0]).square().mean((1, 2, 3))} for _, each, _ in batches)
        run.report(val_psnr=video.psnr(video.gather_columns(errors, accelerator)["error"].mean()))


def train(cfg: Config) -> Autoencoder:
    """Train on the frames of data.path, and return the autoencoder."""
    accelerator = toolkit.make_accelerator(cfg.run)
    network = build_model(cfg).to(accelerator.device)
    data = video.load_clips(cfg.data, video.ClipSettings(frames=1, **cfg.clip.model_dump()), accelerator)
    loader, steps = toolkit.StepLoader(data.train, accelerator, cfg), cfg.total_steps(len(data.train))
    model, optimizer = accelerator.prepare(network, video.make_optimizer(network, cfg.optimizer, cfg.batch_size))

    facts = data.facts | {"vae": video.own_config(network.vae)}
    scoring = {"clips": cfg.monitor.clips}
    with Run(cfg, accelerator, network, facts=facts, steps=steps, maximize="val_psnr", scoring=scoring) as run:
        run.say(data.describe())
        for step in run.steps():
            toolkit.scale_lr(optimizer, video.lr_factor(cfg.optimizer, step, steps))
            optimizer.zero_grad()
            for batch in loader.microbatches(loader.batch(step), model):
                frames = swap_colors(ClipSamples(*batch.data).frames[:, 0], batch.noise, cfg.swap_colors)
                restored, divergence = model(frames, batch.noise)
                error, kl = (restored - frames).square().mean(), divergence.mean()
                loss = error + cfg.kl_weight * kl
                accelerator.backward(loss * batch.share)
                run.log(loss=loss, mse=error, kl=kl)
            toolkit.guarded_step(optimizer, accelerator, cfg.optimizer.max_grad_norm)
            run.log(lr=optimizer.param_groups[0]["lr"])

            if run.every(cfg.eval_every, last=False):
                with run.interruptible():
                    review(run, network, data, cfg, accelerator)
        review(run, network, data, cfg, accelerator)
        run.suggest(f"vae={run.folder}", *cfg.data.as_words(), recipe="video_decoder")
    return network


def export(cfg: Config) -> None:
    """Write run.dir for AutoencoderKL.from_pretrained into out: by default export/ in the run folder."""
    toolkit.trained_facts(cfg, "vae")  # refuses another recipe's run by name
    if toolkit.make_accelerator(cfg.run).is_main_process:
        toolkit.load_trained(model := build_model(cfg), cfg)
        video.export_autoencoder(model.vae, cfg.in_run(), cfg.out)


if __name__ == "__main__":
    toolkit.main(train, export)
