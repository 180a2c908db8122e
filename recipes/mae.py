"""MAE (He et al. 2021): a ViT learns from unlabelled images by reconstructing their masked patches.

With no arguments it learns generated textures. B images, N patches of P values, K of them visible.
"""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
from accelerate import Accelerator
from pydantic import Field, PositiveInt
from torch import Tensor, nn

import toolkit
from toolkit import AbsolutePath, Adjustable, EpochConfig, InputError, Noise, PerCommand, Run, pretraining, segmentation
from toolkit.images import ViewSettings, known_in_view, random_view
from toolkit.pretraining import Decoder, Encoder, ImageData, ImageSamples, Restoration, patchify, unpatchify


class Config(EpochConfig):
    default_steps: ClassVar[int] = 1000
    batch_size: PositiveInt = 32
    data: pretraining.DataSettings = pretraining.DataSettings()
    view: ViewSettings = ViewSettings()
    encoder: pretraining.EncoderSettings = pretraining.EncoderSettings()
    decoder: pretraining.DecoderSettings = pretraining.DecoderSettings()
    mask_ratio: Annotated[float, Field(gt=0, lt=1)] = 0.75
    """Fraction of each image's patches that are masked."""
    normalize_pixels: bool = False
    """Normalise each target patch by its own mean and standard deviation (MAE's norm_pix_loss)."""
    optimizer: pretraining.OptimizerSettings = pretraining.OptimizerSettings(scratch_lr=1e-2)
    eval_every: Adjustable[PositiveInt | None] = 500
    """Steps between evaluations. The last step has one in any case."""
    monitor: Adjustable[pretraining.MonitorSettings] = pretraining.MonitorSettings()
    images: PerCommand[AbsolutePath | None] = None
    """The file or folder that embed reads."""


class MaskedAutoencoder(nn.Module):
    def __init__(self, encoder: Encoder, decoder: Decoder, mask_ratio: float) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        self.patches = encoder.grid[0] * encoder.grid[1]
        self.visible = pretraining.share_of(self.patches, 1 - mask_ratio)
        if not 0 < self.visible < self.patches:
            raise InputError(
                f"mask_ratio={mask_ratio} leaves {self.visible} of {self.patches} patches visible. Change it."
            )

    def forward(self, images: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """The (B, N, P) predicted patches, and (B, N) which were masked: all but those of the K smallest `draws`."""
        kept, _ = pretraining.split_by_draws(draws, self.visible)  # (B, K)
        prefix, tokens = self.encoder.embed(images)
        prefix, tokens = self.encoder.encode(prefix, tokens.take_along_dim(kept[..., None], 1))
        class_token, tokens = self.decoder.project(prefix[:, :1]), self.decoder.project(tokens)
        assert self.decoder.mask_token is not None
        mask_tokens = self.decoder.mask_token.to(tokens.dtype).expand(len(images), self.patches, -1)
        tokens = mask_tokens.scatter(1, kept[..., None].expand_as(tokens), tokens)
        return self.decoder(class_token, tokens), torch.ones_like(draws, dtype=torch.bool).scatter(1, kept, False)


def build_model(
    cfg: Config, facts: dict[str, Any] | None = None, source: "pretraining.Source | None" = None
) -> MaskedAutoencoder:
    """With prompts, the backbone is frozen, and only the prompts and the decoder are trained."""
    source = source or pretraining.open_source(cfg.encoder, facts, cfg)
    encoder = pretraining.make_encoder(cfg.encoder, source, "prompts" if cfg.encoder.prompts else "all")
    decoder = pretraining.make_decoder(
        cfg.decoder, encoder, source, lambda: segmentation.U2Net(3, width=cfg.decoder.width / 64), masks=True
    )
    return MaskedAutoencoder(encoder, decoder, cfg.mask_ratio)


def compute_loss(
    encoder: Encoder, images: Tensor, predicted: Tensor, hidden: Tensor, normalize: bool, known: Tensor | None = None
) -> Tensor:
    """(B,) mean squared errors over the masked patches' `known` values, standardised as the encoder's input is."""
    true = patchify(encoder.standardize(images), encoder.patch_size)
    known = None if known is None else patchify(known, encoder.patch_size)
    if normalize:
        mean, deviation = pretraining.patch_statistics(true, known)
        true = (true - mean) / deviation
    return pretraining.mean_over((predicted.float() - true).square(), hidden, known)


def restore(
    model: MaskedAutoencoder, normalize: bool, images: Tensor, noise: Noise, known: Tensor | None = None
) -> Restoration:
    encoder, (predicted, hidden) = model.encoder, model(images, noise.rand("mask", model.patches))
    masked = patchify(images, encoder.patch_size).masked_fill(hidden[..., None], 0.5)
    errors = compute_loss(encoder, images, predicted, hidden, normalize, known)
    return Restoration(unpatchify(masked, encoder.patch_size, encoder.grid[0]), predicted, hidden, errors)


def validate(
    model: MaskedAutoencoder, data: ImageData, cfg: Config, accelerator: Accelerator, picture: Path
) -> dict[str, float]:
    if data.held_out is None:
        return {}
    batch_size = cfg.microbatch_size or cfg.batch_size // accelerator.num_processes
    restored, normalize = partial(restore, model, cfg.normalize_pixels), cfg.normalize_pixels
    with pretraining.evaluating(model):
        loss = pretraining.held_out_loss(
            restored, data.held_out, model.encoder, normalize, batch_size, cfg.monitor, accelerator, picture, gaps=True
        )
    return {f"{data.held_out_name}_loss": loss}


def train(cfg: Config) -> MaskedAutoencoder:
    """Pre-train on data.path, and return the autoencoder."""
    accelerator = toolkit.make_accelerator(cfg.run)
    source = pretraining.open_source(cfg.encoder, cfg=cfg)
    data, source = pretraining.load_training_data(cfg.data, cfg.encoder, source, cfg)
    network = build_model(cfg, source=source).to(accelerator.device)
    encoder, size = network.encoder, network.encoder.spec.size
    loader = toolkit.StepLoader(data.train.for_training(cfg.batch_size, cfg.run.workers), accelerator, cfg)
    steps = cfg.total_steps(len(data.train))
    schedule = pretraining.Schedule(cfg.optimizer, cfg.batch_size, steps, len(data.train))
    monitor = pretraining.Monitor(encoder, data, cfg.monitor, accelerator)
    optimizer = pretraining.make_optimizer(network, encoder, cfg.optimizer, cfg.batch_size)
    model, optimizer = accelerator.prepare(network, optimizer)

    def review(run: Run) -> None:
        monitor.report(run, **validate(network, data, cfg, accelerator, run.preview_path))
        run.show(run.preview_path)

    facts = data.facts | {"encoder": encoder.spec.to_json()}
    with Run(
        cfg,
        accelerator,
        network,
        state={"monitor": monitor},
        facts=facts,
        steps=steps,
        minimize="val_loss",
        scoring=cfg.monitor.scoring,
    ) as run:
        run.say(f"{encoder.describe()}\n{schedule.describe(encoder)}\n{data.describe()}")
        monitor.measure_baselines()
        for step in run.steps():
            run.log(lr=schedule.apply(optimizer, step))
            optimizer.zero_grad()
            for batch in loader.microbatches(loader.batch(step), model):
                samples = ImageSamples(*batch.data)
                images = random_view(samples.pixels, samples.aspects, batch.noise, cfg.view, size)
                known = known_in_view(samples.pixels, samples.aspects, size, (batch.noise, cfg.view))
                predicted, hidden = model(images, batch.noise.rand("mask", network.patches))
                loss = compute_loss(encoder, images, predicted, hidden, cfg.normalize_pixels, known).mean()
                accelerator.backward(loss * batch.share)
                run.log(loss=loss, unreadable=samples.unreadable.float().mean())
            toolkit.guarded_step(optimizer, accelerator)
            toolkit.average_norm_statistics(network, accelerator)

            if run.every(cfg.eval_every, last=False):
                with run.interruptible():
                    review(run)
        review(run)
        run.suggest("finetune.yaml", f"encoder.name={run.folder}", "data.path=LABELLED", recipe="classify")
    return network


def evaluate(cfg: Config) -> dict[str, float]:
    """Print the held-out loss of run.dir, and write its panels into out: by default held-out.png in the run folder."""
    accelerator = toolkit.make_accelerator(cfg.run)
    facts = toolkit.trained_facts(cfg, "encoder", "training images")
    model = build_model(cfg, facts).to(accelerator.device)
    step, spec = toolkit.load_trained(model, cfg), model.encoder.spec
    data = pretraining.load_data(cfg.data, spec.size, intensity=spec.intensity)
    data.check_held_out(facts["training images"])
    results = validate(model, data, cfg, accelerator, cfg.out or cfg.in_run("held-out.png"))
    if accelerator.is_main_process:
        toolkit.keep_scores(cfg.run.dir, "held-out", results, cfg)
        print(data.describe(), *(f"step {step}: {name} {value:.4g}" for name, value in results.items()), sep="\n")
    return results


def export(cfg: Config) -> None:
    """Write the encoder of run.dir for timm, or its prompts, into out: by default export/ in the run folder."""
    pretraining.export_encoder(cfg.run.dir, cfg.out, toolkit.make_accelerator(cfg.run))


def embed(cfg: Config) -> None:
    """Write the features of images into out: by default features.npz in the run folder."""
    pretraining.embed_images(cfg.run.dir, cfg.images, cfg.out, toolkit.make_accelerator(cfg.run), settings=cfg.data)


def make_predictor(cfg: Config, model: MaskedAutoencoder, facts: dict[str, Any]) -> pretraining.Embedder:
    """What a run from `toolkit.load_run` embeds with."""
    return pretraining.Embedder(model.encoder, facts, cfg.data)


if __name__ == "__main__":
    toolkit.main(train, evaluate, export, embed)
