"""PuzzleTuning (arXiv:2311.06712): a ViT, or only its prompts, learns to put shuffled tiles back into their images.

With no arguments it learns generated textures from scratch. B images, each of M tiles and of N patches of P values.
A tile is a square of whole patches. It is either fixed, and stays in place, or loose, and is shuffled.
"""

import functools
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from accelerate import Accelerator
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

import toolkit
from toolkit import AbsolutePath, Adjustable, EpochConfig, InputError, Noise, PerCommand, Run, pretraining, segmentation
from toolkit.images import ViewSettings, known_in_view, random_view
from toolkit.pretraining import Decoder, Encoder, ImageData, ImageSamples, Restoration, patchify, unpatchify

BelowOne = Annotated[float, Field(ge=0, lt=1)]
WARMUP_TILE = 32  # pixels: during the learning-rate warm-up, a scheduled tile side is the one nearest to this


def shuffle_tiles(
    images: Tensor, noise: Noise, tile: int, fixed_ratio: float, group_size: int, patch_size: int
) -> tuple[Tensor, Tensor]:
    """The (B, C, H, W) puzzles, and the (B, N) mask of the patches that lie in a loose tile.

    Each image keeps ⌊fixed_ratio M⌋ random tiles, at most M − 1. The loose tiles of `group_size` consecutive images are
    pooled and permuted. The permutation depends only on those images' noise, and so not on the number of processes.
    """
    tiles, rows = patchify(images, tile), images.shape[2] // tile  # (B, M, values)
    count = tiles.shape[1]
    fixed = min(pretraining.share_of(count, fixed_ratio), count - 1)
    _, slots = pretraining.split_by_draws(noise.rand("fixed tiles", count), fixed)
    pool = tiles.take_along_dim(slots[..., None], 1).view(-1, group_size * slots.shape[1], tiles.shape[2])
    permutation = noise.rand("deal", slots.shape[1]).view(len(pool), -1).argsort(dim=1, stable=True)
    shuffled = pool.take_along_dim(permutation[..., None], 1).view(len(tiles), -1, tiles.shape[2])
    puzzles = unpatchify(tiles.scatter(1, slots[..., None].expand_as(shuffled), shuffled), tile, rows)

    loose = torch.zeros_like(tiles[..., 0], dtype=torch.bool).scatter(1, slots, True).view(len(tiles), rows, 1, -1, 1)
    return puzzles, loose.expand(-1, -1, tile // patch_size, -1, tile // patch_size).flatten(1)


class CurriculumSettings(toolkit.Settings):
    sizes: Literal["fixed", "linear", "reverse", "loop", "random", "loss_back", "loss_hold"] = "fixed"
    """Schedule of the tile side: fixed, linear, reverse, loop, random, loss_back or loss_hold (docs/puzzle.md)."""
    ratios: Literal["fixed", "decay", "loss_back", "loss_hold"] = "fixed"
    """Schedule of the fraction of unshuffled tiles: fixed, decay, loss_back or loss_hold (docs/puzzle.md)."""
    tile: PositiveInt | None = None
    """Tile side in pixels with sizes=fixed, and always for the held-out loss; by default the patch side."""
    ratio: BelowOne = 0.25
    """Fraction of unshuffled tiles with ratios=fixed, and for the held-out loss. Schedules start at 3 times this."""
    thinning: Literal["all", "odd", "even"] = "all"
    """Tile sides that a schedule uses: all that fit; the 1st, 3rd, 5th, ... (odd); or the 1st, 2nd, 4th, ... (even)."""
    loop_epochs: PositiveInt = 3
    """Epochs that sizes=loop spends on each tile side."""
    size_threshold: PositiveFloat | None = None
    """Epoch loss below which sizes=loss_back or loss_hold shrinks the tiles; by default the first one compared."""
    ratio_threshold: PositiveFloat | None = None
    """Epoch loss below which ratios=loss_back or loss_hold shuffles more tiles; by default the first one compared."""
    threshold_decay: Annotated[float, Field(gt=0, le=1)] = 0.933
    """Factor on size_threshold or ratio_threshold each time that an epoch's loss is below it."""


class Config(EpochConfig):
    default_steps: ClassVar[int] = 1600
    batch_size: PositiveInt = 16
    group_size: PositiveInt = 4
    """Images among which tiles are shuffled. It must divide each process's batch; 1 is a jigsaw within each image."""
    data: pretraining.DataSettings = pretraining.DataSettings()
    view: ViewSettings = ViewSettings(crop_area=0.8, crop_aspect=1, flip_vertical=0.5)
    encoder: pretraining.EncoderSettings = pretraining.EncoderSettings(name="micro_vit")
    decoder: pretraining.DecoderSettings = pretraining.DecoderSettings()
    curriculum: CurriculumSettings = CurriculumSettings()
    normalize_pixels: bool = False
    """Normalise each target patch by its own mean and standard deviation (MAE's norm_pix_loss)."""
    optimizer: pretraining.OptimizerSettings = pretraining.OptimizerSettings(scratch_lr=4e-2)
    eval_every: Adjustable[PositiveInt | None] = 500
    """Steps between evaluations. The last step has one in any case."""
    monitor: Adjustable[pretraining.MonitorSettings] = pretraining.MonitorSettings()
    images: PerCommand[AbsolutePath | None] = None
    """The file or folder that embed reads."""


class ShuffledAutoencoder(nn.Module):
    def __init__(self, encoder: Encoder, decoder: Decoder) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder

    def forward(self, puzzles: Tensor, loose: Tensor) -> Tensor:
        """The (B, N, P) patches of the original images.

        The encoder is not told which of the (B, N) patches are `loose`. At the fixed ones, the decoder gets the patch
        embedding as a hint, with a stop-gradient, in place of the encoder's output.
        """
        prefix, embedded = self.encoder.embed(puzzles)
        prefix, encoded = self.encoder.encode(prefix, embedded)
        hinted = torch.where(loose[..., None], encoded, embedded.detach())
        return self.decoder(self.decoder.project(prefix[:, :1]), self.decoder.project(hinted))


def build_model(
    cfg: Config, facts: dict[str, Any] | None = None, source: "pretraining.Source | None" = None
) -> ShuffledAutoencoder:
    """With prompts, the backbone is frozen, and only the prompts and the decoder are trained."""
    source = source or pretraining.open_source(cfg.encoder, facts, cfg)
    encoder = pretraining.make_encoder(cfg.encoder, source, "prompts" if cfg.encoder.prompts else "all")
    decoder = pretraining.make_decoder(
        cfg.decoder, encoder, source, lambda: segmentation.U2Net(3, width=cfg.decoder.width / 64), masks=False
    )
    return ShuffledAutoencoder(encoder, decoder)


def compute_loss(
    encoder: Encoder, images: Tensor, predicted: Tensor, loose: Tensor, normalize: bool, known: Tensor | None = None
) -> Tensor:
    """(B,) mean squared errors over the loose patches' `known` values, standardised as the encoder's input is."""
    true = patchify(encoder.standardize(images), encoder.patch_size)
    known = None if known is None else patchify(known, encoder.patch_size)
    if normalize:
        mean, deviation = pretraining.patch_statistics(true, known)
        true = (true - mean) / deviation
    return pretraining.mean_over((predicted.float() - true).square(), loose, known)


def fill_with_mean(encoder: Encoder, puzzles: Tensor, loose: Tensor) -> Tensor:
    """(B, N, P) patches that all have the mean colour of their image's fixed tiles."""
    patches, fixed = patchify(encoder.standardize(puzzles), encoder.patch_size), ~loose[..., None]
    colors = patches.unflatten(2, (-1, puzzles.shape[1])).mean(2)  # (B, N, C)
    mean = (colors * fixed).sum(1, keepdim=True) / fixed.sum(1, keepdim=True).clamp(min=1)
    return mean.repeat(1, patches.shape[1], encoder.patch_size**2)


def tile_sizes(size: tuple[int, int], patch_size: int) -> list[int]:
    """The sides of whole patches that tile an image into more than one piece, in ascending order."""
    common = math.gcd(*size)
    sides = [side for side in range(patch_size, common + 1, patch_size) if common % side == 0]
    return [side for side in sides if (side, side) != size] or sides


def fixed_tile(settings: CurriculumSettings, size: tuple[int, int], patch_size: int) -> int:
    sizes = tile_sizes(size, patch_size)
    if settings.tile not in (None, *sizes):
        raise InputError(
            f"curriculum.tile={settings.tile} must be a multiple of the patch side and divide the image. "
            f"Choose from {', '.join(map(str, sizes))}."
        )
    return settings.tile or sizes[0]


class Curriculum:
    """How hard the puzzle is in each epoch. Smaller tiles and fewer fixed ones are harder.

    Feed it each step's loss. Their mean is read once an epoch (a host sync), and only by the loss-driven schedules.
    """

    def __init__(
        self,
        settings: CurriculumSettings,
        size: tuple[int, int],
        patch_size: int,
        epochs: float,
        warmup_fraction: float,
        seed: int,
    ) -> None:
        sizes = tile_sizes(size, patch_size)
        self.fixed_tile = fixed_tile(settings, size, patch_size)
        self._sizes = {"all": sizes, "odd": sizes[::2], "even": sizes[:1] + sizes[1::2]}[settings.thinning]
        self._settings, self._epochs, self._warmup_epochs, self._seed = settings, epochs, warmup_fraction * epochs, seed
        self._epoch, self._losses = 0, torch.zeros(2)  # their sum and their count
        self._thresholds = {"sizes": settings.size_threshold, "ratios": settings.ratio_threshold}
        self._moves = {"sizes": 0, "ratios": 0}  # 1 is harder than planned, -1 easier

    def at(self, epoch: int, step: int) -> tuple[int, float]:
        """The tile side and the fraction of fixed tiles."""
        if epoch != self._epoch:
            self._start_epoch(epoch)
        progress = (epoch - self._warmup_epochs) / (self._epochs - self._warmup_epochs)
        return self._tile(epoch, step, progress), self._ratio(progress)

    def observe(self, loss: Tensor) -> None:
        """Record a step's loss, all-reduced so that every process takes the same decisions."""
        self._losses = self._losses.to(loss.device) + torch.stack([loss.detach(), torch.ones_like(loss)])

    def _start_epoch(self, epoch: int) -> None:
        self._epoch, losses, self._losses = epoch, self._losses, torch.zeros_like(self._losses)
        for name, threshold in self._thresholds.items():
            strategy = getattr(self._settings, name)
            if not strategy.startswith("loss_") or epoch < self._warmup_epochs or not losses[1]:
                continue
            loss = float(losses[0] / losses[1])
            if threshold is None:
                self._thresholds[name] = loss
            elif loss < threshold:
                self._thresholds[name], self._moves[name] = threshold * self._settings.threshold_decay, 1
            else:
                self._moves[name] = -1 if strategy == "loss_back" else 0

    def _tile(self, epoch: int, step: int, progress: float) -> int:
        strategy, sizes = self._settings.sizes, self._sizes
        if strategy == "fixed":
            return self.fixed_tile
        if strategy == "random":
            return sizes[int(random.Random(f"{self._seed} {step}").random() * len(sizes))]
        if progress < -1e-9:
            return min(sizes, key=lambda side: abs(side - WARMUP_TILE))
        if strategy == "loop":
            return sizes[int((epoch - self._warmup_epochs) / self._settings.loop_epochs + 1e-9) % len(sizes)]
        index = min(max(int(progress * len(sizes) + 1e-9) + self._moves["sizes"], 0), len(sizes) - 1)
        return sizes[index if strategy == "linear" else -1 - index]

    def _ratio(self, progress: float) -> float:
        base = self._settings.ratio
        if self._settings.ratios == "fixed" or progress < -1e-9:
            return base
        highest = min(3 * base, 0.9)
        lowest = min(max(base / 2, 0.2), highest)
        return min(max((1 - 0.1 * self._moves["ratios"]) * (1 - progress) * highest, lowest), highest)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "losses": self._losses, "thresholds": self._thresholds, "moves": self._moves}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._losses = state["epoch"], state["losses"]
        self._thresholds, self._moves = state["thresholds"], state["moves"]


def validate(
    model: ShuffledAutoencoder, data: ImageData, tile: int, cfg: Config, accelerator: Accelerator, picture: Path
) -> dict[str, float]:
    """The held-out loss, at one tile side and one ratio throughout, so that it is comparable across a run.

    Beside it stands the loss of `fill_with_mean` on the same puzzles, which a model that restores no structure has.
    """
    if (images := data.held_out) is None:
        return {}
    encoder, normalize = model.encoder, cfg.normalize_pixels

    def loss_of(solve: Callable[[Tensor, Tensor], Tensor], settings: pretraining.MonitorSettings) -> float:
        def restore(originals: Tensor, noise: Noise, known: Tensor | None = None) -> Restoration:
            group_size = math.gcd(cfg.group_size, len(originals))  # the last batch may be short
            puzzles, loose = shuffle_tiles(originals, noise, tile, cfg.curriculum.ratio, group_size, encoder.patch_size)
            predicted = solve(puzzles, loose)
            errors = compute_loss(encoder, originals, predicted, loose, normalize, known)
            return Restoration(puzzles, predicted, loose, errors)

        batch_size = math.lcm(cfg.group_size, 8)
        return pretraining.held_out_loss(
            restore, images, encoder, normalize, batch_size, settings, accelerator, picture, gaps=True
        )

    with pretraining.evaluating(model):
        results = {f"{data.held_out_name}_loss": loss_of(model, cfg.monitor)}
    if not normalize:  # a normalised patch has no mean to fill in
        unseen = cfg.monitor.model_copy(update={"previews": 0})
        results["mean_fill_loss"] = loss_of(functools.partial(fill_with_mean, encoder), unseen)
    return results


def train(cfg: Config) -> ShuffledAutoencoder:
    """Pre-train on data.path, and return the autoencoder."""
    accelerator = toolkit.make_accelerator(cfg.run)
    if cfg.batch_size % (multiple := cfg.group_size * accelerator.num_processes):
        raise InputError(
            f"Each process needs whole groups of group_size={cfg.group_size}. Make batch_size={cfg.batch_size} a "
            f"multiple of {multiple}, or lower group_size."
        )
    source = pretraining.open_source(cfg.encoder, cfg=cfg)
    data, source = pretraining.load_training_data(cfg.data, cfg.encoder, source, cfg)
    network = build_model(cfg, source=source).to(accelerator.device)
    encoder, size = network.encoder, network.encoder.spec.size
    steps = cfg.total_steps(len(data.train))
    schedule = pretraining.Schedule(cfg.optimizer, cfg.batch_size, steps, len(data.train))
    curriculum = Curriculum(
        cfg.curriculum,
        size,
        encoder.patch_size,
        cfg.epochs or schedule.epochs,
        cfg.optimizer.warmup_fraction,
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
        scoring=cfg.monitor.scoring,
    ) as run:
        run.say(f"{encoder.describe()}\n{schedule.describe(encoder)}\n{data.describe()}")
        monitor.measure_baselines()
        for step in run.steps():
            run.log(lr=schedule.apply(optimizer, step))
            tile, ratio = curriculum.at(step * cfg.batch_size // len(data.train), step)

            # Tiles are shuffled before the batch is split, so that microbatches do not cut through groups.
            batch = loader.batch(step)
            samples = ImageSamples(*batch.data)
            images = random_view(samples.pixels, samples.aspects, batch.noise, cfg.view, size)
            known = known_in_view(samples.pixels, samples.aspects, size, (batch.noise, cfg.view))
            puzzles, loose = shuffle_tiles(images, batch.noise, tile, ratio, cfg.group_size, encoder.patch_size)
            optimizer.zero_grad()
            total = images.new_zeros(())
            for part in loader.microbatches(batch, model):
                rows = part.rows
                predicted = model(puzzles[rows], loose[rows])
                own = None if known is None else known[rows]
                errors = compute_loss(encoder, images[rows], predicted, loose[rows], cfg.normalize_pixels, own)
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
    step, spec = toolkit.load_trained(model, cfg), model.encoder.spec
    data = pretraining.load_data(cfg.data, spec.size, intensity=spec.intensity)
    data.check_held_out(facts["training images"])
    tile = fixed_tile(cfg.curriculum, model.encoder.spec.size, model.encoder.patch_size)
    results = validate(model, data, tile, cfg, accelerator, cfg.out or cfg.in_run("held-out.png"))
    if accelerator.is_main_process:
        toolkit.keep_scores(cfg.run.dir, "held-out", results, cfg)
        print(data.describe(), *(f"step {step}: {name} {value:.4g}" for name, value in results.items()), sep="\n")
    return {name: value for name, value in results.items() if name != "mean_fill_loss"}


def export(cfg: Config) -> None:
    """Write the encoder of run.dir for timm, or its prompts, into out: by default export/ in the run folder."""
    pretraining.export_encoder(cfg.run.dir, cfg.out, toolkit.make_accelerator(cfg.run))


def embed(cfg: Config) -> None:
    """Write the features of images into out: by default features.npz in the run folder."""
    pretraining.embed_images(cfg.run.dir, cfg.images, cfg.out, toolkit.make_accelerator(cfg.run), settings=cfg.data)


def make_predictor(cfg: Config, model: ShuffledAutoencoder, facts: dict[str, Any]) -> pretraining.Embedder:
    """What a run from `toolkit.load_run` embeds with."""
    return pretraining.Embedder(model.encoder, facts, cfg.data)


if __name__ == "__main__":
    toolkit.main(train, evaluate, export, embed)
