"""PuzzleTuning (arXiv:2311.06712): a ViT, or only its prompts, learns to put shuffled tiles back into their images.

With no arguments it learns generated textures from scratch. B images, N patches of P values.
"""

import math
from pathlib import Path
from typing import ClassVar

import torch
from accelerate import Accelerator
from pydantic import PositiveInt
from torch import Tensor, nn

import toolkit
from toolkit import AbsolutePath, Adjustable, EpochConfig, InputError, Noise, PerCommand, Run, pretraining, segmentation
from toolkit.images import ViewSettings, random_view
from toolkit.pretraining import Decoder, Encoder, ImageData, Restoration, Samples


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
    monitor: Adjustable[pretraining.MonitorSettings] = pretraining.MonitorSettings()
    images: PerCommand[AbsolutePath | None] = None
    """The file or folder that embed reads."""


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


def build_model(cfg: Config) -> ShuffledAutoencoder:
    """With prompts, only they and the decoder are trained."""
    source = pretraining.open_source(cfg.encoder)
    encoder = pretraining.make_encoder(cfg.encoder, source, "prompts" if cfg.encoder.prompts else "all")
    decoder = pretraining.make_decoder(
        cfg.decoder, encoder, source, lambda: segmentation.U2Net(3, width=cfg.decoder.width / 64), masks=False
    )
    return ShuffledAutoencoder(encoder, decoder)


def validate(
    model: ShuffledAutoencoder, data: ImageData, tile: int, cfg: Config, accelerator: Accelerator, picture: Path
) -> dict[str, float]:
    """At one tile side and one ratio throughout, so that the figures of a run can be compared."""
    if data.held_out is None:
        return {}

    def restore(images: Tensor, noise: Noise) -> Restoration:
        group_size = math.gcd(cfg.group_size, len(images))  # the last batch may be short
        side = model.encoder.patch_size
        puzzles, loose = pretraining.shuffle_tiles(images, noise, tile, cfg.curriculum.ratio, group_size, side)
        return Restoration(puzzles, model(puzzles, loose), loose)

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
    steps, steps_per_epoch = cfg.total_steps(len(data.train)), len(data.train) / cfg.batch_size
    curriculum = pretraining.Curriculum(
        cfg.curriculum,
        size,
        encoder.patch_size,
        cfg.epochs or steps / steps_per_epoch,
        cfg.optimizer.warmup,
        cfg.run.seed,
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
            factor = pretraining.lr_factor(cfg.optimizer, step, steps, steps_per_epoch)
            toolkit.scale_lr(optimizer, factor)
            tile, ratio = curriculum.at(step * cfg.batch_size // len(data.train), step)

            # Tiles are dealt before the batch is split, so that microbatches do not cut through groups.
            batch = loader.batch(step)
            samples = Samples(*batch.data)
            images = random_view(samples.pixels, samples.aspects, batch.noise, cfg.view, size)
            puzzles, loose = pretraining.shuffle_tiles(
                images, batch.noise, tile, ratio, cfg.group_size, encoder.patch_size
            )
            optimizer.zero_grad()
            total = images.new_zeros(())
            for part in loader.microbatches(batch, model):
                rows = part.rows
                predicted = model(puzzles[rows], loose[rows])
                errors = pretraining.restoration_loss(
                    images[rows], predicted, loose[rows], encoder, cfg.normalize_pixels
                )
                loss = errors.mean() * part.share
                accelerator.backward(loss)
                total += loss.detach()
            toolkit.guarded_step(optimizer, accelerator)
            toolkit.average_norm_statistics(network, accelerator)
            curriculum.observe(accelerator.reduce(total, "mean"))
            run.log(loss=total, tile=tile, fixed_ratio=ratio, unreadable=samples.unreadable.float().mean())
            run.log(lr=factor * pretraining.peak_lr(cfg.optimizer, cfg.batch_size))

            if run.every(cfg.monitor.every, last=False):
                with run.interruptible():
                    review(run)
        review(run)
    return network


def evaluate(cfg: Config) -> dict[str, float]:
    """Print the held-out loss of run.dir, and write its panels into out: by default held-out.png in the run folder."""
    accelerator = toolkit.make_accelerator(cfg.run)
    facts = toolkit.trained_facts(cfg, "encoder", "training images")
    own_encoder = pretraining.EncoderSettings(name=str(cfg.run.dir))  # its first source may be gone
    model = build_model(cfg.model_copy(update={"encoder": own_encoder})).to(accelerator.device)
    step, data = toolkit.load_trained(model, cfg), pretraining.load_data(cfg.data, model.encoder.spec.size)
    data.check_held_out(facts["training images"])
    tile = pretraining.fixed_tile(cfg.curriculum, model.encoder.spec.size, model.encoder.patch_size)
    results = validate(model, data, tile, cfg, accelerator, cfg.out or Path(cfg.run.dir or "", "held-out.png"))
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
