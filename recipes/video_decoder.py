"""GLOBER's first stage (Sun et al. 2023): encode a clip as one global code, and decode any frame of it by diffusion.

With no arguments it learns generated clips of moving discs, without a VAE. B clips of L frames.
"""

import math
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn

import toolkit
from toolkit import EMA, AbsolutePath, Adjustable, Batch, EpochConfig, InputError, PerCommand, Run, Settings, video
from toolkit.video import ClipData, ClipSamples, Conditions, VideoDecoder

BelowOne = Annotated[float, Field(ge=0, lt=1)]


class AdversarialSettings(Settings):
    weight: NonNegativeFloat = 0
    """Weight of the adversarial coherence loss on frame pairs; GLOBER's is 0.1. At 0 there is no discriminator."""
    widths: video.Widths = (32, 64)
    """The discriminator's channels at each level."""


class Config(EpochConfig):
    default_steps: ClassVar[int] = 1600
    batch_size: PositiveInt = 8
    vae: Adjustable[video.ModelName | None] = None
    """Frozen VAE: a frame_vae.py run, or Stable Diffusion or an AutoencoderKL (hub name or folder); by default none."""
    data: video.DataSettings = video.DataSettings()
    clip: video.ClipSettings = video.ClipSettings()
    condition: video.ConditionSettings = video.ConditionSettings()
    augment: video.AugmentSettings = video.AugmentSettings()
    encoder: video.EncoderSettings = video.EncoderSettings()
    control: video.ControlSettings = video.ControlSettings()
    unet: video.UNetSettings = video.UNetSettings()
    diffusion: video.DiffusionSettings = video.DiffusionSettings()
    denoised_frames: PositiveInt = 2
    """Frames of each clip on which a step computes the diffusion loss."""
    auxiliary_frames: PositiveInt = 4
    """Frames of each clip, the denoised ones included, whose clean latents the auxiliary head regresses."""
    auxiliary_weight: NonNegativeFloat = 1
    """Weight of the auxiliary head's MSE on clean latents, which teaches a small model motion; 0 removes the head."""
    auxiliary_warmup_fraction: BelowOne = 0.55
    """Fraction of the steps, at the start, that train on the auxiliary loss without the UNet, and so are quick."""
    kl_weight: NonNegativeFloat = 1e-6
    """Weight of the global code's KL divergence from N(0, I), summed over the code."""
    condition_dropout: BelowOne = 0.05
    """Probability of dropping a clip's condition and, independently, its key frames, for classifier-free guidance."""
    adversarial: AdversarialSettings = AdversarialSettings()
    optimizer: video.OptimizerSettings = video.OptimizerSettings()
    ema_decay: BelowOne = 0
    """Decay of the EMA of all trained weights, which is evaluated and exported; 0 uses the live weights."""
    checkpointing: Adjustable[bool] = False
    """Gradient checkpointing: recompute activations in the backward pass, which saves memory and costs time."""
    eval_every: Adjustable[PositiveInt | None] = 500
    """Steps between evaluations. The last step has one in any case."""
    monitor: Adjustable[video.MonitorSettings] = video.MonitorSettings()
    decoding: Adjustable[video.FrameSampling] = video.FrameSampling()
    output: PerCommand[video.OutputSettings] = video.OutputSettings()
    videos: PerCommand[AbsolutePath | None] = None
    """A video or a folder for reconstruct and evaluate, in place of the held-out ones."""
    clips: PerCommand[PositiveInt | None] = None
    """Maximum number of clips that reconstruct samples (by default 8) or evaluate scores (by default monitor.clips)."""
    weights: PerCommand[Literal["last", "best"]] = "last"
    """Checkpoint that the verbs other than train load: last, or best (by validation loss; needs run.keep_best)."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.auxiliary_warmup_fraction and not self.auxiliary_weight:
            raise ValueError("auxiliary_warmup_fraction needs an auxiliary_weight. Set both to 0, or neither")
        if self.adversarial.weight and self.denoised_frames < 2:
            raise ValueError("The adversarial loss needs pairs of frames. Set denoised_frames=2")
        if self.wanted_frames > self.clip.frames:
            raise ValueError(f"A clip has {self.clip.frames} frames. Lower denoised_frames and auxiliary_frames")
        if (
            self.unet.lock != "none"
            and not self.unet.name
            and not (self.run.init_from and not self.run.init_skip and self.run.init_strict)
        ):
            raise ValueError("unet.lock would freeze random weights. Set unet.name, or run.init_from for all weights")
        return self

    @property
    def wanted_frames(self) -> int:
        return max(self.denoised_frames, self.auxiliary_frames if self.auxiliary_weight else 0)


def build_model(cfg: Config, facts: dict[str, Any]) -> VideoDecoder:
    """The decoder that a trained run's `facts` describe. The caller loads the weights, so nothing is downloaded."""
    return VideoDecoder.from_spec(video.DecoderSpec(**facts["video decoder"]))


def start_model(cfg: Config, conditions: Conditions) -> tuple[VideoDecoder, bool]:
    """A new decoder with its pretrained parts, and whether the statistics of its latents are still to be measured."""
    decoder, unmeasured = video.make_decoder(
        conditions,
        clip=cfg.clip,
        vae=cfg.vae,
        encoder=cfg.encoder,
        control=cfg.control,
        unet=cfg.unet,
        diffusion=cfg.diffusion,
        auxiliary=cfg.auxiliary_weight > 0,
        dropout=cfg.condition_dropout > 0,
        init_from=cfg.run.init_from,
    )
    decoder.check(cfg.decoding)
    if cfg.checkpointing:
        video.enable_checkpointing(decoder)
    return decoder, unmeasured


class Losses(NamedTuple):
    terms: dict[str, Tensor]
    real: Tensor | None = None
    fake: Tensor | None = None
    """(B, 2, C, h, w) each: two frames' latents x₀ in temporal order, and the UNet's one-step estimates x̂₀."""


def compute_losses(
    network: VideoDecoder, coder: nn.Module, denoiser: nn.Module | None, batch: Batch, cfg: Config
) -> Losses:
    """The unweighted terms. `coder` and `denoiser` are the network's as Accelerate wrapped them.

    kl         ½ Σ (μ² + σ² − 1 − log σ²) of the global code's posterior
    auxiliary  MSE of the auxiliary head's estimate of the clean latents x₀, or 0 where the key frames were dropped
    diffusion  MSE of the UNet's prediction of ε or v. The warm-up passes no `denoiser`, and has no such term.
    """
    samples, noise, count = ClipSamples(*batch.data), batch.noise, cfg.denoised_frames
    latents = video.augment(network.coder.standardize(samples.frames), noise, cfg.augment)  # (B, L, C, h, w)
    order = noise.rand("wanted", cfg.clip.frames).argsort(stable=True)
    wanted = torch.cat([order[:, :count].sort().values, order[:, count : cfg.wanted_frames]], dim=1)
    targets = latents.take_along_dim(wanted[..., None, None, None], 1)
    has_keys = noise.rand("drop key frames", 1, 1, 1, 1) >= cfg.condition_dropout
    coded = coder(latents[:, network.key_frames] * has_keys, wanted, noise.randn("code", *network.code_shape))

    divergence = coded.mean.square() + coded.log_variance.exp() - 1 - coded.log_variance
    terms = {"kl": divergence.sum((1, 2, 3)).mean() / 2}
    if coded.guess is not None:
        terms["auxiliary"] = ((coded.guess - targets).square() * has_keys).mean()
    if denoiser is None:
        return Losses(terms)

    tokens = torch.where(
        noise.rand("drop condition", 1, 1) >= cfg.condition_dropout, samples.tokens, network.null_tokens
    )
    noised = network.diffusion.add_noise(targets[:, :count], noise)
    features = [maps[:, :count] for maps in coded.features]
    predicted = denoiser(noised.values, noised.timesteps, features, coded.code, tokens)
    terms["diffusion"] = F.mse_loss(predicted, noised.target)
    estimates = network.diffusion.clean_estimate(noised.values, noised.timesteps, predicted)
    return Losses(terms, targets[:, :2], estimates[:, :2])


def mixed_pairs(real: Tensor, fake: Tensor) -> Tensor:
    """(3 B, 2, C, h, w): the pairs in which the first frame, the second, or both are estimates."""
    return torch.cat([torch.stack([a[:, 0], b[:, 1]], dim=1) for a, b in ((fake, real), (real, fake), (fake, fake))])


def coherence_loss(discriminator: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
    """The generator's hinge loss, mean max(0, 1 − D(pair)) over the mixed pairs. D's weights get no gradient."""
    discriminator.requires_grad_(False)
    loss = F.relu(1 - discriminator(mixed_pairs(real, fake))).mean()
    discriminator.requires_grad_(True)
    return loss


def discriminator_loss(discriminator: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
    """The hinge loss, mean max(0, 1 − y D(pair)), over six kinds of pair.

    y = 1 for the real pair in its true order, and −1 for the three mixed pairs and the reversed real and fake ones.
    """
    scores = discriminator(torch.cat([real, mixed_pairs(real, fake), real.flip(1), fake.flip(1)]))
    return F.relu(torch.cat([1 - scores[: len(real)], 1 + scores[len(real) :]])).mean()


def lr_factor(settings: video.OptimizerSettings, step: int, auxiliary_steps: int, steps: int) -> float:
    """The auxiliary warm-up has no cooldown. The schedule starts again when the UNet joins."""
    if step < auxiliary_steps:
        return min((step + 1) / max(settings.warmup_steps, 1), 1)
    return video.lr_factor(settings, step - auxiliary_steps, steps - auxiliary_steps)


def review(
    run: Run, network: VideoDecoder, exported: VideoDecoder, data: ClipData, cfg: Config, accelerator: Accelerator
) -> None:
    shown = data.val or data.train
    video.preview_reconstructions(run.preview_path, exported, shown, cfg.monitor.previews, cfg.decoding, accelerator)
    run.show(run.preview_path)
    if data.val:
        results = video.decoder_losses(exported, data.val, cfg.monitor.clips, accelerator)
        if exported is not network:
            raw = video.decoder_losses(network, data.val, cfg.monitor.clips, accelerator)
            results["val_loss_raw"] = raw["val_loss"]
        run.report(**results)


def train(cfg: Config) -> VideoDecoder:
    """Train on the clips of data.path, and return the decoder."""
    accelerator = toolkit.make_accelerator(cfg.run)
    conditions = Conditions(cfg.condition, cfg.data)
    network, unmeasured = start_model(cfg, conditions)
    data = video.load_clips(cfg.data, cfg.clip, accelerator, network.to(accelerator.device).codec, conditions)
    if unmeasured:
        network.coder.standardize.measure(data.train.read(data.train.places(256), accelerator.device).frames)
    loader, steps = toolkit.StepLoader(data.train, accelerator, cfg), cfg.total_steps(len(data.train))
    warmup_steps = math.floor(cfg.auxiliary_warmup_fraction * steps)
    weights = {
        "diffusion": 1,
        "auxiliary": cfg.auxiliary_weight,
        "kl": cfg.kl_weight,
        "coherence": cfg.adversarial.weight,
    }

    ema = EMA(network) if cfg.ema_decay else None
    exported = ema.model if ema else network
    assert isinstance(exported, VideoDecoder)
    optimizer = video.make_optimizer(network, cfg.optimizer, cfg.batch_size)
    coder, denoiser, optimizer = accelerator.prepare(network.coder, network.denoiser, optimizer)
    if cfg.adversarial.weight:
        discriminator = video.PairDiscriminator(network.latent_shape, cfg.adversarial.widths).to(accelerator.device)
        discriminator_optimizer = video.make_optimizer(discriminator, cfg.optimizer, cfg.batch_size)
        prepared_discriminator, discriminator_optimizer = accelerator.prepare(discriminator, discriminator_optimizer)

    facts = data.facts | {"video decoder": network.spec.model_dump(mode="json"), "VAE": network.codec.fingerprint()}
    facts["warm-up steps"] = warmup_steps
    state = {"ema": ema} if ema else {}
    with Run(
        cfg,
        accelerator,
        network,
        state=state,
        export=exported,
        facts=facts,
        steps=steps,
        minimize="val_loss",
        scoring={"clips": cfg.monitor.clips},
    ) as run:
        if network.codec.fingerprint() != facts["VAE"]:
            raise InputError("run.init_from was trained on another VAE's latents. Set vae to that one.")
        run.say(f"{conditions.describe()}\n{data.describe()}")
        for step in run.steps():
            warming = step < warmup_steps
            factor = lr_factor(cfg.optimizer, step, warmup_steps, steps)

            # Update the encoder, the control branch and, after the warm-up, the UNet.
            toolkit.scale_lr(optimizer, factor)
            optimizer.zero_grad()
            batch, pairs = loader.batch(step), []
            for part in loader.microbatches(batch, coder, denoiser):
                terms, real, fake = compute_losses(network, coder, None if warming else denoiser, part, cfg)
                if cfg.adversarial.weight and real is not None and fake is not None:
                    terms["coherence"] = coherence_loss(discriminator, real, fake)
                    pairs.append((real, fake.detach()))
                loss = torch.stack([weights[name] * term for name, term in terms.items()]).sum()
                accelerator.backward(loss * part.share)
                run.log(loss=loss, **terms)
            applied = toolkit.guarded_step(optimizer, accelerator, cfg.optimizer.max_grad_norm)
            if ema:  # EMA warm-up: the decay starts low, so that the initial weights are soon forgotten
                ema.update(applied, min(cfg.ema_decay, (2 + step) / (11 + step)))
            run.log(lr=optimizer.param_groups[0]["lr"])

            # Update the discriminator, on the same batch.
            if pairs:
                toolkit.scale_lr(discriminator_optimizer, factor)
                discriminator_optimizer.zero_grad()
                for part, (real, fake) in zip(loader.microbatches(batch, prepared_discriminator), pairs, strict=True):
                    loss = discriminator_loss(prepared_discriminator, real, fake)
                    accelerator.backward(loss * part.share)
                    run.log(discriminator=loss)
                toolkit.guarded_step(discriminator_optimizer, accelerator, cfg.optimizer.max_grad_norm)

            if not warming and run.every(cfg.eval_every, last=False):
                with run.interruptible():
                    review(run, network, exported, data, cfg, accelerator)
        review(run, network, exported, data, cfg, accelerator)
        run.suggest(f"decoder={run.folder}", *cfg.data.as_words(), recipe="video_generator")
    return exported


def load_model(cfg: Config, accelerator: Accelerator) -> tuple[VideoDecoder, ClipData, int]:
    """The decoder in run.dir, the data as it sees it, and the step of its weights."""
    decoder = build_model(cfg, toolkit.trained_facts(cfg, "video decoder"))
    step = toolkit.load_trained(decoder.to(accelerator.device).eval(), cfg, best=cfg.weights == "best")
    decoder.check(cfg.decoding)
    conditions = Conditions.of_run(cfg.condition, decoder.spec.condition)
    data = video.load_clips(cfg.data, cfg.clip, accelerator, decoder.codec, conditions, cfg.videos)
    accelerator.print(f"Using the weights of step {step}\n{data.describe()}")
    return decoder, data, step


def evaluate(cfg: Config) -> dict[str, dict[str, float]]:
    """Score held-out reconstructions beside trivial baselines, into out: by default scores.json in the run folder."""
    accelerator = toolkit.make_accelerator(cfg.run)
    out, (decoder, data, step) = video.scores_file(cfg.run.dir, cfg.out), load_model(cfg, accelerator)
    data.check_held_out(toolkit.trained_facts(cfg, "training videos")["training videos"])
    if data.val is None:
        raise InputError("No video is held out. Name others with videos=FOLDER.")
    scores = video.decoder_scores(decoder, data.val, cfg.clips or cfg.monitor.clips, cfg.decoding, accelerator)
    if accelerator.is_main_process:
        toolkit.keep_scores(cfg.run.dir, "held-out", scores, cfg)
        print(video.save_scores(out, scores, step))
    return scores


def reconstruct(cfg: Config) -> Path:
    """Sample held-out clips from their key frames, into out: by default a folder in reconstructed/ of the run."""
    accelerator = toolkit.make_accelerator(cfg.run)
    decoder, data, step = load_model(cfg, accelerator)
    clips, count = data.val or data.train, cfg.clips or 8
    return video.save_reconstructions(
        decoder, clips, count, cfg.decoding, cfg.output, step, cfg.in_run(), cfg.out, accelerator
    )


if __name__ == "__main__":
    toolkit.main(train, evaluate, reconstruct)
