"""A classifier on a pretrained encoder: a linear probe, full fine-tuning, or prompts alone.

With no arguments it trains a small ResNet from scratch on generated textures.
"""

from typing import Annotated, Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

import toolkit
from toolkit import AbsolutePath, Adjustable, EpochConfig, InputError, PerCommand, Run, RunSettings, pretraining
from toolkit.images import ViewSettings, random_view
from toolkit.pretraining import ClassScores, Encoder, ImageSamples


class ExportSettings(toolkit.Settings):
    format: Literal["encoder", "timm", "onnx"] = "encoder"
    """What export writes: encoder (alone, for timm), timm (with its head) or onnx (raw pixels to probabilities)."""


class Config(EpochConfig):
    default_steps: ClassVar[int] = 300
    mode: Literal["full", "linear", "prompts"] = "full"
    """What to train: full (everything), linear (the head, on cached features) or prompts (those and the head)."""
    data: pretraining.DataSettings = pretraining.DataSettings()
    view: ViewSettings = ViewSettings(crop_area=0.6)
    augment: pretraining.AugmentSettings = pretraining.AugmentSettings()
    encoder: pretraining.EncoderSettings = pretraining.EncoderSettings(name="mini_resnet")
    optimizer: pretraining.OptimizerSettings = pretraining.OptimizerSettings(
        scratch_lr=3e-3, reference_batch_size=None, beta2=0.999
    )
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Label smoothing ε: the target is (1 − ε) one-hot + ε / classes."""
    balance: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Balanced sampling: a class of n images is drawn ∝ n^(1 − this). 0 is as the data is, and 1 is all alike."""
    eval_every: Adjustable[PositiveInt | None] = 100
    """Steps between evaluations. The last step has one in any case."""
    split: PerCommand[Literal["train", "val", "test"] | None] = None
    """The split that evaluate scores; by default test, or else val."""
    images: PerCommand[AbsolutePath | None] = None
    """The file or folder that predict and embed read; or labelled images that evaluate scores in place of a split."""
    labels: PerCommand[AbsolutePath | None] = None
    """A table like data.labels with the classes of images, for evaluate; by default their folders or shards tell."""
    weights: PerCommand[Literal["best", "last"]] = "best"
    """Checkpoint that the verbs other than train load: best (by accuracy on val, if there is that split) or last."""
    export: PerCommand[ExportSettings] = ExportSettings()
    run: RunSettings = RunSettings(keep_best=1)


class Head(nn.Linear):
    """A linear probe standardises its features by those of the training set. The other modes leave them as they are."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes)
        nn.init.normal_(self.weight, std=0.001)  # large random weights would wreck the encoder in the first steps
        nn.init.zeros_(self.bias)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))

    def forward(self, features: Tensor) -> Tensor:
        return super().forward((features - self.mean) / self.deviation)


class Classifier(nn.Module):
    def __init__(self, encoder: Encoder, classes: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, Head(encoder.width, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(images))


def build_encoder(
    cfg: Config, facts: dict[str, Any] | None = None, source: "pretraining.Source | None" = None
) -> Encoder:
    trains: Literal["all", "prompts", "nothing"] = "all" if cfg.mode == "full" else "nothing"
    source = source or pretraining.open_source(cfg.encoder, facts, cfg)
    return pretraining.make_encoder(cfg.encoder, source, "prompts" if cfg.mode == "prompts" else trains)


def build_model(cfg: Config, facts: dict[str, Any], encoder: Encoder | None = None) -> Classifier:
    """Training passes its own `encoder`, which has its initial weights."""
    return Classifier(encoder or build_encoder(cfg, facts), len(facts["classes"]))


def train(cfg: Config) -> Classifier:
    """Train on data.path, labelled by its class folders, its shards or data.labels, and return the classifier."""
    accelerator = toolkit.make_accelerator(cfg.run)
    linear = cfg.mode == "linear"
    if cfg.labels:
        raise InputError(f"labels is for evaluate. To train on that table, set data.labels={cfg.labels}.")
    if linear and cfg.run.init_from:
        raise InputError("A linear probe computes its features before run.init_from is read. Use encoder.name.")
    if linear and cfg.augment != pretraining.AugmentSettings():
        raise InputError("A linear probe computes its features once, without augmentation. Leave augment out.")
    source = pretraining.open_source(cfg.encoder, cfg=cfg)
    data, source = pretraining.load_training_data(cfg.data, cfg.encoder, source, cfg, labelled=True)
    encoder = build_encoder(cfg, source=source)
    if not linear:
        pretraining.check_batch_norms(encoder, cfg.batch_size // accelerator.num_processes, cfg.microbatch_size)
    size = encoder.spec.size
    (view,), flips = pretraining.suit_views(() if linear else data.classes, cfg.view)
    network = build_model(cfg, data.facts, encoder).to(accelerator.device)

    dataset: Dataset
    if linear:
        encoder.requires_grad_(False)  # also a network that build_model put in
        features = pretraining.extract(encoder, data.train, size, accelerator)
        held_out = data.held_out and pretraining.extract(encoder, data.held_out, size, accelerator)
        network.head.mean.copy_(features.values.mean(0))
        network.head.deviation.copy_((features.values.var(0, correction=0) + 1e-6).sqrt())
        dataset = TensorDataset(features.values, features.labels)
    else:
        dataset = data.train.for_training(cfg.batch_size, cfg.run.workers)
        if cfg.augment.rand_augment:
            dataset = pretraining.RandAugmented(dataset, cfg.augment, encoder.spec)
    # Loader workers would have nothing to do for features that are in memory.
    loading = cfg.model_copy(update={"run": cfg.run.model_copy(update={"workers": 0})}) if linear else cfg
    train_labels = features.labels if linear else data.train.files.labels
    sample_weights = pretraining.balance_weights(train_labels, cfg.balance) if cfg.balance else None
    loader = toolkit.StepLoader(dataset, accelerator, loading, weights=sample_weights)
    steps = cfg.total_steps(len(data.train))
    schedule = pretraining.Schedule(cfg.optimizer, cfg.batch_size, steps, len(data.train))
    optimizer = pretraining.make_optimizer(network, encoder, cfg.optimizer, cfg.batch_size)
    model, optimizer = accelerator.prepare(network.head if linear else network, optimizer)

    def inputs_and_targets(batch: toolkit.Batch) -> tuple[Tensor, Tensor]:
        """The targets are (B, classes) probabilities, as the loss on class indices has no deterministic CUDA kernel."""
        if linear:
            inputs, labels = batch.data
        else:
            pixels, aspects, labels, unreadable = ImageSamples(*batch.data)
            inputs = random_view(pixels, aspects, batch.noise, view, size)
            inputs = pretraining.erase(inputs, batch.noise, cfg.augment.erasing, encoder)
            run.log(unreadable=unreadable.float().mean())
        targets = labels[:, None] == torch.arange(len(data.classes), device=labels.device)
        return pretraining.mix(inputs, targets.float(), batch.noise, cfg.augment)

    @torch.no_grad()
    def validate(run: Run) -> ClassScores:
        assert data.held_out
        found = held_out if linear and held_out else pretraining.extract(encoder, data.held_out, size, accelerator)
        logits = network.head(found.values.to(accelerator.device)).float().cpu()
        scores, name = ClassScores.of(found._replace(values=logits), data.classes), data.held_out_name
        run.report(**{f"{name}_accuracy": scores.accuracy, f"{name}_loss": scores.loss})
        return scores

    facts = data.facts | {"encoder": encoder.spec.to_json(), "classifier": cfg.mode}
    if linear:  # its checkpoints hold only the head, so a resume must find the same encoder
        facts["encoder weights"] = f"{pretraining.magnitude(encoder.state_dict()):.9g}"
    with Run(cfg, accelerator, network, facts=facts, steps=steps, maximize="val_accuracy") as run:
        run.say(f"{encoder.describe()}\n{schedule.describe(encoder)}\n{data.describe()}{flips}")
        if sample_weights is not None:
            run.say(pretraining.describe_balance(train_labels, sample_weights, data.classes))
        for step in run.steps():
            run.log(lr=schedule.apply(optimizer, step))
            optimizer.zero_grad()
            whole = loader.batch(step)
            mixed = inputs_and_targets(whole) if cfg.augment.mixes else None  # a microbatch could part a pair
            for batch in loader.microbatches(whole, model):
                inputs, targets = (each[batch.rows] for each in mixed) if mixed else inputs_and_targets(batch)
                loss = F.cross_entropy(model(inputs), targets, label_smoothing=cfg.label_smoothing)
                accelerator.backward(loss * batch.share)
                run.log(loss=loss)
            toolkit.guarded_step(optimizer, accelerator)
            toolkit.average_norm_statistics(model, accelerator)

            if run.every(cfg.eval_every, last=False) and data.held_out:
                with run.interruptible():
                    validate(run)
        if data.held_out:
            run.say(f"The final weights on the {data.held_out_name} split:\n{validate(run).table()}")
        run.suggest("predict", "images=FOLDER")
    return network


def load_model(cfg: Config, accelerator: Accelerator) -> tuple[Classifier, list[str], int]:
    """The classifier in run.dir, its class names, and the step of its weights."""
    facts = toolkit.trained_facts(cfg, "classifier", "classes", "encoder")
    model = build_model(cfg, facts).to(accelerator.device).eval()
    step = toolkit.load_trained(model, cfg, best=cfg.weights == "best")
    accelerator.print(f"Using the weights of step {step}")
    return model, facts["classes"], step


def evaluate(cfg: Config) -> ClassScores:
    """Score the run in run.dir on a split, into out: by default scores-SPLIT.json in the run folder."""
    accelerator = toolkit.make_accelerator(cfg.run)
    model, classes, step = load_model(cfg, accelerator)
    facts, size = toolkit.trained_facts(cfg, "training images", "stored size"), model.encoder.spec.size
    intensity = model.encoder.spec.intensity
    if cfg.images:
        split, stored_size = "images", tuple(facts["stored size"])
        images = pretraining.load_labelled(cfg.images, classes, stored_size, cfg.data, intensity, cfg.labels)
    elif cfg.labels:
        raise InputError("labels is the table of the folder in images. Set images too, or use data.labels.")
    else:
        data = pretraining.load_data(cfg.data, size, labelled=True, intensity=intensity, classes=classes)
        if data.facts["training images"] != facts["training images"] or list(data.classes) != classes:
            raise InputError(
                "The training images or classes are not the run's. Check data.path, or score others with images=FOLDER."
            )
        split = cfg.split or ("test" if "test" in data.splits else "val")
        if split not in data.splits:
            raise InputError(
                f"The data has no {split} split, only {' and '.join(data.splits)}. Set split to one of them."
            )
        images = data.splits[split]
        accelerator.print(data.describe())
    kind = images.result_kind("class scores") if cfg.images else "class scores"
    out = pretraining.result_path(cfg.out, cfg.in_run(f"scores-{split}.json"), kind)
    logits = pretraining.extract(model, images, size, accelerator)
    scores = ClassScores.of(logits, classes)
    if accelerator.is_main_process:
        scores.save(out, kind, step=step, split=split)
        toolkit.keep_scores(cfg.run.dir, split, {"accuracy": scores.accuracy, "loss": scores.loss}, cfg)
        print(f"{scores.table()}\nThe scores of {len(logits.labels):,} of {len(images):,} images are in {out}")
    return scores


def predict(cfg: Config) -> None:
    """Write the class of each of images into out: by default predictions.csv in the run folder."""
    accelerator = toolkit.make_accelerator(cfg.run)
    model, classes, _ = load_model(cfg, accelerator)
    images = pretraining.images_to_use(cfg.run.dir, cfg.images, cfg.data)
    out = pretraining.result_path(cfg.out, cfg.in_run("predictions.csv"), images.result_kind("predicted classes"))
    logits = pretraining.extract(model, images, model.encoder.spec.size, accelerator)
    if accelerator.is_main_process:
        pretraining.save_predictions(out, logits, images, classes)


def export(cfg: Config) -> None:
    """Write run.dir in export.format into out: by default export/, export-timm/ or export-onnx/ in the run folder."""
    accelerator, best = toolkit.make_accelerator(cfg.run), cfg.weights == "best"
    if cfg.export.format == "encoder":
        pretraining.export_encoder(cfg.run.dir, cfg.out, accelerator, best)
    elif accelerator.is_main_process:
        model = load_model(cfg, accelerator)[0]
        if cfg.export.format == "timm":
            pretraining.export_timm(model.encoder, model.head, cfg.in_run(), cfg.out, best)
        else:
            pretraining.export_onnx(model, model.encoder, cfg.in_run(), cfg.out, best)


def embed(cfg: Config) -> None:
    """Write the features of images into out: by default features.npz in the run folder."""
    accelerator = toolkit.make_accelerator(cfg.run)
    pretraining.embed_images(cfg.run.dir, cfg.images, cfg.out, accelerator, cfg.weights == "best", cfg.data)


def make_predictor(cfg: Config, model: Classifier, facts: dict[str, Any]) -> pretraining.Predictor:
    """What a run from `toolkit.load_run` predicts and embeds with."""
    return pretraining.Predictor(model, model.encoder, facts, cfg.data)


if __name__ == "__main__":
    toolkit.main(train, evaluate, predict, export, embed)
