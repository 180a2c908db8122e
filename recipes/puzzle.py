"""PuzzleTuning (arXiv:2311.06712): a ViT, or only its prompts, learns to put shuffled tiles back into their images.

With no arguments it learns generated textures from scratch. B images, N patches of P values.
"""

import math
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate import Accelerator
from pydantic import PositiveInt
from torch import Tensor, nn

import toolkit
from toolkit import AbsolutePath, Adjustable, EpochConfig, InputError, Noise, PerCommand, Run, pretraining, segmentation
from toolkit.images import ViewSettings, random_view
from toolkit.pretraining import Decoder, Encoder, ImageData, Restoration, Samples, patchify, unpatchify


class Config(EpochConfig):
    default_steps: ClassVar[int] = 1600
    batch_size: PositiveInt = 16
    group_size: PositiveInt = 4
    """Images that exchange loose tiles. It must divide each process's batch; 1 is a jigsaw within each image."""
    data: pretraining.DataSettings = pretraining.DataSettings()
    view: ViewSettings = ViewSettings(crop_area=0.8, crop_aspect=1, flip_vertical=0.5)
    encoder: pretraining.EncoderSettings = pretraining.EncoderSettings(name="micro_vit")
    decoder: pretraining.DecoderSettings = pretraining.DecoderSettings()
    curriculum: pretraining.CurriculumSettings = pretraining.CurriculumSettings()
    normalize_pixels: bool = False
    """Predict each patch relative to its own mean and deviation."""
    optimizer: pretraining.OptimizerSettings = pretraining.OptimizerSettings(lr=4e-2)
    eval_every: Adjustable[PositiveInt | None] = 500
    """Steps between evaluations. The last step has one in any case."""
    monitor: Adjustable[pretraining.MonitorSettings] = pretraining.MonitorSettings()
    images: PerCommand[AbsolutePath | None] = None
    """The file or folder that embed reads."""


def shuffle_tiles(
    images: Tensor, noise: Noise, tile: int, fixed_ratio: float, group_size: int, patch_size: int
) -> tuple[Tensor, Tensor]:
    """The (B, C, H, W) puzzles, and the (B, N) mask of the patches that lie in a loose slot.

    Each run of `group_size` images shares one permutation, which depends on nothing but their own noise.
    """
    tiles, rows = patchify(images, tile), images.shape[2] // tile  # (B, M, values)
    count = tiles.shape[1]
    fixed = min(pretraining.share_of(count, fixed_ratio), count - 1)
    _, slots = pretraining.split_by_draws(noise.rand("fixed tiles", count), fixed)
    pool = tiles.take_along_dim(slots[..., None], 1).view(-1, group_size * slots.shape[1], tiles.shape[2])
    permutation = noise.rand("deal", slots.shape[1]).view(len(pool), -1).argsort(dim=1, stable=True)
    dealt = pool.take_along_dim(permutation[..., None], 1).view(len(tiles), -1, tiles.shape[2])
    puzzles = unpatchify(tiles.scatter(1, slots[..., None].expand_as(dealt), dealt), tile, rows)

    loose = torch.zeros_like(tiles[..., 0], dtype=torch.bool).scatter(1, slots, True).view(len(tiles), rows, 1, -1, 1)
    return puzzles, loose.expand(-1, -1, tile // patch_size, -1, tile // patch_size).flatten(1)


class ShuffledAutoencoder(nn.Module):
    def __init__(self, encoder: Encoder, decoder: Decoder) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder

    def forward(self, puzzles: Tensor, loose: Tensor) -> Tensor:
        """The (B, N, P) patches of the original images. Only the decoder learns which of the (B, N) are `loose`."""
        prefix, embedded = self.encoder.embed(puzzles)
        prefix, encoded = self.encoder.encode(prefix, embedded)
        hinted = torch.where(loose[..., None], encoded, embedded.detach())
        return self.decoder(self.decoder.project(prefix[:, :1]), self.decoder.project(hinted))


def build_model(cfg: Config, facts: dict[str, Any] | None = None) -> ShuffledAutoencoder:
    """With prompts, only they and the decoder are trained."""
    source = pretraining.open_source(cfg.encoder, facts)
    encoder = pretraining.make_encoder(cfg.encoder, source, "prompts" if cfg.encoder.prompts else "all")
    decoder = pretraining.make_decoder(
        cfg.decoder, encoder, source, lambda: segmentation.U2Net(3, width=cfg.decoder.width / 64), masks=False
    )
    return ShuffledAutoencoder(encoder, decoder)


def compute_loss(encoder: Encoder, images: Tensor, predicted: Tensor, loose: Tensor, normalize: bool) -> Tensor:
    """(B,) mean squared errors of the loose patches, standardised as the encoder's input is."""
    true = patchify(encoder.standardize(images), encoder.patch_size)
    if normalize:
        mean, deviation = pretraining.patch_statistics(true)
        true = (true - mean) / deviation
    return torch.where(loose, (predicted.float() - true).square().mean(-1), 0).sum(1) / loose.sum(1)


def validate(
    model: ShuffledAutoencoder, data: ImageData, tile: int, cfg: Config, accelerator: Accelerator, picture: Path
) -> dict[str, float]:
    """At one tile side and one ratio throughout, so that the figures of a run can be compared."""
    if data.held_out is None:
        return {}

    def restore(images: Tensor, noise: Noise) -> Restoration:
        group_size = math.gcd(cfg.group_size, len(images))  # the last batch may be short
        side = model.encoder.patch_size
        puzzles, loose = shuffle_tiles(images, noise, tile, cfg.curriculum.ratio, group_size, side)
        predicted = model(puzzles, loose)
        errors = compute_loss(model.encoder, images, predicted, loose, cfg.normalize_pixels)
        return Restoration(puzzles, predicted, loose, errors)

    at_once = math.lcm(cfg.group_size, 8)
    with pretraining.evaluating(model):
        loss = pretraining.held_out_loss(
            restore, data.held_out, model.encoder, cfg.normalize_pixels, at_once, cfg.monitor, accelerator, picture
        )
    return {f"{data.held_out_name}_loss": loss}


def train(cfg: Config) -> ShuffledAutoencoder:
    """Pre-train on data.path, and return the autoencoder."""
    accelerator = toolkit.make_accelerator(cfg.run)
    if cfg.batch_size % (multiple := cfg.group_size * accelerator.num_processes):
        raise InputError(
            f"Each process needs whole groups of group_size={cfg.group_size}. Make batch_size={cfg.batch_size} a "
            f"multiple of {multiple}, or lower group_size."
        )
    network = build_model(cfg).to(accelerator.device)
    encoder, size = network.encoder, network.encoder.spec.size
    data = pretraining.load_data(cfg.data, size)
    steps = cfg.total_steps(len(data.train))
    schedule = pretraining.Schedule(cfg.optimizer, cfg.batch_size, steps, len(data.train))
    curriculum = pretraining.Curriculum(
        cfg.curriculum, size, encoder.patch_size, cfg.epochs or schedule.epochs, cfg.optimizer.warmup, cfg.run.seed
    )
    loader = toolkit.StepLoader(data.train.for_training(cfg.batch_size, cfg.run.workers), accelerator, cfg)
    monitor = pretraining.Monitor(encoder, data, cfg.monitor, accelerator)
    optimizer = pretraining.make_optimizer(network, encoder, cfg.optimizer, cfg.batch_size)
    model, optimizer = accelerator.prepare(network, optimizer)

    def review(run: Run) -> None:
        monitor.report(run, **validate(network, data, curriculum.fixed_tile, cfg, accelerator, run.preview_path))
        run.show(run.preview_path)

    with Run(
        cfg,
        accelerator,
        network,
        state={"monitor": monitor, "curriculum": curriculum},
        facts=data.facts | {"encoder": encoder.spec.to_json()},
        steps=steps,
        minimize="val_loss",
    ) as run:
        run.say(f"{encoder.describe()}\n{data.describe()}")
        monitor.measure_baselines()
        for step in run.steps():
            run.log(lr=schedule.apply(optimizer, step))
            tile, ratio = curriculum.at(step * cfg.batch_size // len(data.train), step)

            # Tiles are dealt before the batch is split, so that microbatches do not cut through groups.
            batch = loader.batch(step)
            samples = Samples(*batch.data)
            images = random_view(samples.pixels, samples.aspects, batch.noise, cfg.view, size)
            puzzles, loose = shuffle_tiles(images, batch.noise, tile, ratio, cfg.group_size, encoder.patch_size)
            optimizer.zero_grad()
            total = images.new_zeros(())
            for part in loader.microbatches(batch, model):
                rows = part.rows
                predicted = model(puzzles[rows], loose[rows])
                errors = compute_loss(encoder, images[rows], predicted, loose[rows], cfg.normalize_pixels)
                loss = errors.mean() * part.share
                accelerator.backward(loss)
                total += loss.detach()
            toolkit.guarded_step(optimizer, accelerator)
            toolkit.average_norm_statistics(network, accelerator)
            curriculum.observe(accelerator.reduce(total, "mean"))
            run.log(loss=total, tile=tile, fixed_ratio=ratio, unreadable=samples.unreadable.float().mean())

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
    step, data = toolkit.load_trained(model, cfg), pretraining.load_data(cfg.data, model.encoder.spec.size)
    data.check_held_out(facts["training images"])
    tile = pretraining.fixed_tile(cfg.curriculum, model.encoder.spec.size, model.encoder.patch_size)
    results = validate(model, data, tile, cfg, accelerator, cfg.out or cfg.in_run("held-out.png"))
    accelerator.print(
        data.describe(), *(f"step {step}: {name} {value:.4g}" for name, value in results.items()), sep="\n"
    )
    return results


def export(cfg: Config) -> None:
    """Write the encoder of run.dir for timm, or its prompts, into out: by default export/ in the run folder."""
    pretraining.export_encoder(cfg.run.dir, cfg.out, toolkit.make_accelerator(cfg.run))


def embed(cfg: Config) -> None:
    """Write the features of images into out: by default features.npz in the run folder."""
    pretraining.embed_images(cfg.run.dir, cfg.images, cfg.out, toolkit.make_accelerator(cfg.run))


if __name__ == "__main__":
    toolkit.main(train, evaluate, export, embed)
