"""Semantic segmentation with any network: from a folder of images and masks to a model, scores and new masks.

With no arguments it learns to tell discs, boxes and bars apart in generated pictures.
"""

import math
import time
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from accelerate import Accelerator
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

import toolkit
from toolkit import EMA, AbsolutePath, Adjustable, EpochConfig, PerCommand, Run, RunSettings, Settings, segmentation
from toolkit.images import Intensity
from toolkit.segmentation import Classes, LabelledImages, Scores, Segmenter, Target

Facts = dict[str, Any]


class ModelSettings(Settings):
    kind: Literal["u2net", "u2net_small", "u2net_full", "upernet", "unet", "deeplabv3plus", "segformer"] = "u2net"
    """u2net has SiLU and a pooling branch, and the next two are the paper's. The last three need the smp extra."""
    width: PositiveFloat = 0.5
    """Multiplies all of U²-Net's channel counts, or those of UPerNet's decoder. 1 is the published size."""
    backbone: str = "resnet18.a1_in1k"
    """For all but U²-Net: a timm name, hf-hub:REPO, or a folder that timm saved."""
    pretrained: bool = True
    """Whether the backbone starts from its published weights."""

    @property
    def has_backbone(self) -> bool:
        return not self.kind.startswith("u2net")

    @model_validator(mode="after")
    def _refuse_unused_backbone(self) -> "ModelSettings":
        if not self.has_backbone and self.backbone != ModelSettings.model_fields["backbone"].default:
            raise ValueError("U²-Net has no backbone; set model.kind=upernet")
        return self


class LossSettings(Settings):
    cross_entropy: NonNegativeFloat = 1.0
    """The weight of the softmax cross-entropy."""
    dice: NonNegativeFloat = 1.0
    """The weight of the soft Dice loss, 1 − the mean Dice score over classes."""
    bce: NonNegativeFloat = 0.0
    """The weight of the binary cross-entropy of each class against the rest."""
    class_weights: Literal["equal", "sqrt", "median"] | tuple[NonNegativeFloat, ...] = "equal"
    """Class weights of the cross-entropy: equal, median (median frequency / class frequency), its sqrt, or a list."""
    stride: PositiveInt | None = None
    """The loss takes one pixel of each square of this side (1, 3 or 5); by default 1, or 5 beyond 256 classes."""

    def stride_for(self, classes: int) -> int:
        return self.stride or (5 if classes > 256 else 1)

    @model_validator(mode="after")
    def _check(self) -> "LossSettings":
        if self.stride not in (None, 1, 3, 5):
            raise ValueError("there is no such stride; set loss.stride to 1, 3 or 5")
        if not (self.cross_entropy or self.dice or self.bce):
            raise ValueError("all terms have weight 0; raise loss.cross_entropy, loss.dice or loss.bce")
        if self.class_weights != "equal" and not self.cross_entropy:
            raise ValueError("class weights act on the cross-entropy, whose weight is 0; set loss.class_weights=equal")
        return self


class ExportSettings(Settings):
    format: Literal["onnx"] = "onnx"
    """What export writes: onnx, a graph from raw pixels to each pixel's class scores."""


class Config(EpochConfig):
    default_steps: ClassVar[int] = 300
    batch_size: PositiveInt = 8
    data: segmentation.InstrumentDataSettings = segmentation.InstrumentDataSettings()
    augment: segmentation.AugmentSettings = segmentation.AugmentSettings()
    model: ModelSettings = ModelSettings()
    loss: LossSettings = LossSettings()
    optimizer: segmentation.OptimizerSettings = segmentation.OptimizerSettings()
    balance: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Balanced sampling: an image is drawn ∝ f^−this, where a share f of the images holds its rarest class."""
    ema_decay: Annotated[float, Field(ge=0, lt=1)] = 0.9999
    """Final decay of the EMA of the weights, which is evaluated and exported; 0 makes it the live weights."""
    ema_ramp_steps: NonNegativeInt = 100
    """Time constant of the EMA's warm-up: its decay is ema_decay × (1 − exp(−step / this))."""
    eval_every: Adjustable[PositiveInt | None] = 100
    """Steps between validations and previews. The last step has them in any case."""
    preview_images: Adjustable[AbsolutePath | None] = None
    """A folder of unlabelled images, up to 16 of which get an overlay at each validation."""
    predict: Adjustable[segmentation.PredictSettings] = segmentation.PredictSettings()
    split: PerCommand[Literal["train", "val", "test"]] = "val"
    """The split that evaluate scores."""
    images: PerCommand[toolkit.OneOrMore[AbsolutePath]] = ()
    """The files or folders that predict reads; or one folder that evaluate scores in place of a split."""
    masks: PerCommand[AbsolutePath | None] = None
    """For evaluate's images: a folder of masks, encoded as the training masks were, or their annotations."""
    weights: PerCommand[Literal["best", "last"]] = "best"
    """Checkpoint that evaluate, predict and export load: best (by validation mIoU) or last."""
    export: PerCommand[ExportSettings] = ExportSettings()
    run: RunSettings = RunSettings(keep_best=1)


def build_model(cfg: Config, facts: Facts) -> nn.Module:
    """Any module that takes (B, channels, H, W) images in [0, 1] to (B, classes, h, w) logits, or to several such.

    A trained run's `facts` also describe its backbone. The caller loads the weights, so nothing is downloaded.
    """
    classes, size = len(Classes.from_json(facts["classes"])), (facts["size"][0], facts["size"][1])
    intensity = Intensity.of_run(facts)  # None for 8-bit RGB
    kind, name, pretrained = cfg.model.kind, cfg.model.backbone, cfg.model.pretrained and "backbone" not in facts
    stride = cfg.loss.stride_for(classes)
    model: nn.Module
    if kind == "upernet":
        backbone = segmentation.Backbone(name, pretrained, size, facts.get("backbone"), intensity)
        model = segmentation.UPerNet(classes, backbone, cfg.model.width, stride)
    elif kind in ("u2net", "u2net_small", "u2net_full"):
        model = segmentation.U2Net(classes, kind, cfg.model.width, intensity, stride)
    else:
        model = segmentation.SmpNetwork(kind, classes, name, pretrained, facts.get("backbone"), intensity)
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def compute_losses(
    outputs: list[Tensor], target: Target, class_weights: Tensor, totals: Tensor, weights: LossSettings
) -> dict[str, Tensor]:
    """The terms that have a weight, each summed over all outputs of the network (deep supervision)."""
    mean_weight, coverage = totals
    terms = {
        "cross_entropy": lambda logits: segmentation.cross_entropy(logits, target, class_weights, mean_weight),
        "dice": lambda logits: 1 - segmentation.soft_dice(logits, target).mean(),
        "bce": lambda logits: segmentation.binary_cross_entropy(logits, target, coverage).mean(),
    }
    outputs = [segmentation.laid_out_for_losses(logits) for logits in outputs]
    return {name: torch.stack([*map(term, outputs)]).sum() for name, term in terms.items() if getattr(weights, name)}


def ema_decay(cfg: Config, updates: int) -> float:
    return cfg.ema_decay * (1 - math.exp(-updates / cfg.ema_ramp_steps) if cfg.ema_ramp_steps else 1)


def load_and_augment(
    run: Run, loader: toolkit.StepLoader, step: int, cfg: Config, size: tuple[int, int], background: int
) -> tuple[toolkit.Batch, Tensor, Tensor]:
    """A step's batch with its augmented (B, C, H, W) images and (B, H, W) labels. Logs the time that this takes."""
    started = time.perf_counter()
    batch = loader.batch(step)
    images, labels = batch.data  # (B, H, W, 3) uint8 or (B, H, W, C) float, and (B, H, W)
    images, labels = segmentation.augment(images, labels, batch.noise, cfg.augment, size, background)
    run.log(load_and_augment_seconds=time.perf_counter() - started)
    return batch, images, labels


def review(
    run: Run, segmenter: Segmenter, data: LabelledImages, previews: dict[str, Path], accelerator: Accelerator
) -> Scores | None:
    """Report the validation scores, if there is such a split, and draw the previews."""
    scores = None
    if "val" in data.splits:
        scores = segmentation.score_split(segmenter, data.splits["val"], data.classes, accelerator)
        run.report(**{f"val_{name}": value for name, value in scores.means.items()})
    if accelerator.is_main_process:
        shown = data.splits.get("val") or data.splits["train"]
        segmentation.save_overlays(run.preview_path, segmenter, shown, data.classes)
        segmentation.save_previews(run.preview_path.with_suffix(""), segmenter, previews, data.classes)
        run.show(run.preview_path)
    return scores


def train(cfg: Config) -> nn.Module:
    """Train on data.path, and return the EMA of the model."""
    accelerator = toolkit.make_accelerator(cfg.run)
    pretrained = cfg.model.has_backbone and cfg.model.pretrained
    data = segmentation.load_data(cfg.data, accelerator)
    data = segmentation.keep_window(data, cfg, cfg.model.backbone if pretrained else None)
    previews = segmentation.find_previews(cfg.preview_images, reader=data.reader)
    classes, shares = data.classes, torch.from_numpy(data.split("train").shares)
    class_weights = segmentation.class_weights(cfg.loss.class_weights, shares).to(accelerator.device)
    background, stride = int(shares.argmax()), cfg.loss.stride_for(len(classes))
    samples = segmentation.TrainingSamples(data, cfg.data)
    total_samples = cfg.epochs and cfg.epochs * len(samples)
    schedule = segmentation.Schedule.plan(cfg.optimizer, cfg.batch_size, cfg.total_steps(len(samples)), total_samples)
    if cfg.balance and cfg.data.rare_crops == 1:
        raise toolkit.InputError("With data.rare_crops=1 every window chooses its own image. Set balance=0.")
    sample_weights = segmentation.balance_weights(data, cfg.balance) if cfg.balance else None
    loader = toolkit.StepLoader(samples, accelerator, cfg, schedule.batch_size_at, weights=sample_weights)

    network = build_model(cfg, data.facts | toolkit.resumed_facts(cfg, "model.backbone", "backbone")).to(
        accelerator.device
    )
    # The run stores what was chosen for this data, so that resuming and test-time augmentation follow it.
    augment, about_augment = segmentation.suit_augmentation(cfg.augment, data)
    cfg = cfg.model_copy(update={"augment": augment, "run": segmentation.match_classes(network, data, cfg)})
    ema = EMA(network)
    segmenter = Segmenter(ema.model, data.size, cfg.data, cfg.augment, cfg.predict, data.facts)
    backbone = network.backbone if isinstance(network, segmentation.UPerNet | segmentation.SmpNetwork) else None
    optimizer = segmentation.make_optimizer(network, cfg.optimizer, cfg.batch_size, backbone if pretrained else None)
    model, optimizer = accelerator.prepare(network, optimizer)

    with Run(
        cfg,
        accelerator,
        network,
        state={"ema": ema},
        export=ema.model,
        facts=data.facts | {"backbone": backbone and backbone.config},
        steps=schedule.steps,
        maximize="val_mean_iou",
        scoring=cfg.predict.model_dump(mode="json", exclude={"overlays"}),
    ) as run:
        channels = data.reader.intensity.channels if data.reader.intensity else 3
        run.say(f"{segmentation.describe_model(ema.model, data.size, channels)}\n{data.describe()}")
        run.say(about_augment)
        if isinstance(network, segmentation.SmpNetwork) and cfg.model.width != ModelSettings().width:
            run.say(f"warning: model.width has no effect on {cfg.model.kind}.")
        if sample_weights is not None:
            run.say(segmentation.describe_balance(data, sample_weights))
        samples.fill_cache(accelerator.process_index, accelerator.num_processes)
        for step in run.steps():
            lr = schedule.apply(optimizer, step)
            size = segmentation.input_size_at(step, data.size, cfg.augment, cfg.run.seed)
            batch, images, labels = load_and_augment(run, loader, step, cfg, size, background)
            run.log(lr=lr, batch_size=schedule.batch_size_at(step), input_height=size[0], input_width=size[1])

            labels = segmentation.strided(labels, stride)  # (B, H // stride, W // stride), as the logits will be
            # The denominators are all-reduced, so that a labelled pixel weighs the same in any microbatch or process.
            totals = accelerator.reduce(segmentation.pixel_totals(labels, class_weights), "mean")
            optimizer.zero_grad()
            for part in loader.microbatches(batch, model):
                target = Target.from_labels(labels[part.rows], len(classes))
                outputs = segmentation.logits_of(model, images[part.rows], stride)
                terms = compute_losses(outputs, target, class_weights, totals, cfg.loss)
                loss = sum(getattr(cfg.loss, name) * term for name, term in terms.items())
                accelerator.backward(loss * part.share)
                run.log(loss=loss, **terms)
            applied = toolkit.guarded_step(optimizer, accelerator)
            toolkit.average_norm_statistics(network, accelerator)
            ema.update(applied, ema_decay(cfg, step + 1))

            if run.every(cfg.eval_every, last=False):
                with run.interruptible():
                    review(run, segmenter, data, previews, accelerator)
        if (scores := review(run, segmenter, data, previews, accelerator)) and accelerator.is_main_process:
            segmentation.save_scores(run.folder / "evaluation/final", scores, step=schedule.steps)
            run.say(f"The final moving average on the validation split:\n{scores.table()}")
        run.suggest("predict", "images=FOLDER")
    return ema.model


def load_model(cfg: Config, accelerator: Accelerator) -> tuple[Segmenter, Facts, int]:
    """The run in run.dir with what it knows of its data, and the step of its weights."""
    of_instruments = "intensity", "image kind", "channel files"
    facts = toolkit.trained_facts(cfg, "classes", "size", "training images", "backbone", optional=of_instruments)
    model = build_model(cfg, facts).to(accelerator.device).eval()
    step = toolkit.load_trained(model, cfg, best=cfg.weights == "best")
    accelerator.print(f"Using the moving average of step {step} (weights={cfg.weights})")
    return Segmenter(model, tuple(facts["size"]), cfg.data, cfg.augment, cfg.predict, facts), facts, step


def evaluate(cfg: Config) -> Scores:
    """Score the run in run.dir on a split, into out: by default evaluation/SPLIT in the run folder."""
    accelerator = toolkit.make_accelerator(cfg.run)
    segmenter, facts, step = load_model(cfg, accelerator)
    classes = Classes.from_json(facts["classes"])
    if len(cfg.images) != (cfg.masks is not None):
        raise toolkit.InputError("To score other pairs, set both images and masks, each to one folder.")
    wanted = (cfg.images[0], cfg.masks) if cfg.masks else cfg.split
    split, notes = segmentation.load_split(wanted, cfg.data, facts, accelerator)
    accelerator.print("".join(f"note: {note}\n" for note in notes), end="")
    out = cfg.out or cfg.in_run("evaluation", "other" if cfg.images else cfg.split)
    for name in ("scores.json", "confusion.png", "overlays.png"):
        toolkit.check_out(out / name, cfg.run.dir)
    scores = segmentation.score_split(segmenter, split, classes, accelerator)
    if accelerator.is_main_process:
        keys = {"data", "predict", "split", "images", "masks", "weights"}
        settings = cfg.model_dump(mode="json", include=keys)
        print(scores.table())
        segmentation.save_scores(out, scores, step=step, settings=settings)
        toolkit.keep_scores(cfg.run.dir, "images" if cfg.images else cfg.split, scores.means, cfg)
        segmentation.save_overlays(out / "overlays.png", segmenter, split, classes)
        print(f"The scores and pictures are in {out}")
    return scores


def predict(cfg: Config) -> None:
    """Write masks and overlays for images into out: by default predictions/ in the run folder."""
    accelerator = toolkit.make_accelerator(cfg.run)
    images = segmentation.find_images(cfg.images, "images", cfg.data)
    segmenter, facts, _ = load_model(cfg, accelerator)
    classes, out = Classes.from_json(facts["classes"]), cfg.out or cfg.in_run("predictions")
    inputs = segmentation.data_files(cfg.data)
    count = segmentation.save_predictions(out, segmenter, images, classes, cfg.predict.overlays, accelerator, inputs)
    accelerator.print(f"{count:,} masks are in {out / 'masks'}")


def export(cfg: Config) -> None:
    """Write the run in run.dir as an ONNX model into out: by default export-onnx/ in the run folder."""
    accelerator = toolkit.make_accelerator(cfg.run)
    if accelerator.is_main_process:
        segmentation.export_onnx(load_model(cfg, accelerator)[0], cfg.in_run(), cfg.out, cfg.weights == "best")


def make_predictor(cfg: Config, model: nn.Module, facts: Facts) -> segmentation.Predictor:
    """What a run from `toolkit.load_run` predicts with."""
    segmenter = Segmenter(model, tuple(facts["size"]), cfg.data, cfg.augment, cfg.predict, facts)
    return segmentation.Predictor(segmenter, facts)


def inspect(cfg: Config) -> None:
    """Say what data.path holds and what looks wrong, and draw some samples into out, by default samples.png."""
    accelerator = toolkit.make_accelerator(cfg.run)
    data, out = segmentation.load_data(cfg.data, accelerator), cfg.out or Path("samples.png")
    if accelerator.is_main_process:
        print(data.describe(), segmentation.suit_augmentation(cfg.augment, data)[1], sep="\n")
        segmentation.save_samples(out, data, cfg.data, cfg.augment)
        print(f"Some training samples, {data.size[0]} high and {data.size[1]} wide, are in {out}")


if __name__ == "__main__":
    toolkit.main(train, inspect, evaluate, predict, export)
