"""GLOBER's second stage (Sun et al. 2023): a diffusion transformer generates global codes for a frozen decoder.

It needs a run of video_decoder.py. With no arguments it takes the newest one, and learns the generated moving discs.
"""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from pydantic import Field, PositiveInt
from torch import Tensor, nn

import toolkit
from toolkit import EMA, AbsolutePath, Adjustable, Batch, EpochConfig, InputError, PerCommand, Run, video
from toolkit.video import ClipSamples, Conditions, Prompter, VideoDecoder, VideoGenerator, example_prompts

BelowOne = Annotated[float, Field(ge=0, lt=1)]


class Config(EpochConfig):
    default_steps: ClassVar[int] = 1000
    batch_size: PositiveInt = 32
    decoder: Adjustable[AbsolutePath | None] = None
    """A run or a checkpoint of video_decoder.py, which also sets the clips; by default runs/video_decoder's newest."""
    data: video.DataSettings = video.DataSettings()
    condition: video.ConditionSettings = video.ConditionSettings()
    transformer: video.TransformerSettings = video.TransformerSettings()
    diffusion: video.DiffusionSettings = video.DiffusionSettings()
    condition_dropout: BelowOne = 0.1
    """Probability of replacing a clip's condition by the null condition, for classifier-free guidance."""
    optimizer: video.OptimizerSettings = video.OptimizerSettings(lr=1.5e-3)
    ema_decay: BelowOne = 0
    """Decay of the EMA of the transformer's weights, which is evaluated and exported; 0 uses the live weights."""
    checkpointing: Adjustable[bool] = False
    """Gradient checkpointing: recompute activations in the backward pass, which saves memory and costs time."""
    eval_every: Adjustable[PositiveInt | None] = 500
    """Steps between evaluations. The last step has one in any case."""
    monitor: Adjustable[video.MonitorSettings] = video.MonitorSettings(clips=128)
    sampling: Adjustable[video.CodeSampling] = video.CodeSampling()
    decoding: Adjustable[video.FrameSampling] = video.FrameSampling()
    prompt: PerCommand[str | None] = None
    """The caption or class for which generate samples a clip; by default a few from the training data."""
    prompts: PerCommand[AbsolutePath | None] = None
    """A text file with one prompt for generate on each line, in place of prompt."""
    repeats: PerCommand[PositiveInt] = 1
    """Clips that generate samples for each prompt."""
    output: PerCommand[video.OutputSettings] = video.OutputSettings()
    clips: PerCommand[PositiveInt] = 48
    """How many clips evaluate generates."""
    weights: PerCommand[Literal["last", "best"]] = "last"
    """Checkpoint that the verbs other than train load: last, or best (by validation loss; needs run.keep_best)."""


def build_model(cfg: Config, facts: dict[str, Any]) -> VideoGenerator:
    """The generator and decoder that a trained run's `facts` describe."""
    spec = video.GeneratorSpec(**facts["video generator"])
    return VideoGenerator(spec, VideoDecoder.from_spec(spec.decoder))


def start_model(cfg: Config, decoder: VideoDecoder) -> tuple[VideoGenerator, Prompter]:
    """A new generator for this decoder's codes."""
    generator, prompter = video.make_generator(
        decoder, cfg.condition, cfg.data, cfg.transformer, cfg.diffusion, dropout=cfg.condition_dropout > 0
    )
    generator.check(cfg.sampling, cfg.decoding)
    if cfg.checkpointing:
        video.enable_checkpointing(generator.transformer)
    return generator, prompter


def compute_loss(
    network: VideoGenerator, model: nn.Module, batch: Batch, cfg: Config, accelerator: Accelerator
) -> Tensor:
    """MSE of the prediction of ε or v on standardised codes. `model` is the transformer as Accelerate wrapped it."""
    samples, noise = ClipSamples(*batch.data), batch.noise
    with accelerator.autocast():
        codes = network.transformer.standardize(network.decoder.encode(samples.frames))
    kept = noise.rand("drop condition", 1, 1) >= cfg.condition_dropout
    tokens = torch.where(kept, samples.tokens, network.transformer.null_tokens)
    noised = network.diffusion.add_noise(codes, noise)
    return F.mse_loss(model(noised.values, noised.timesteps, tokens), noised.target)


def find_decoder(cfg: Config) -> Path:
    finished = sorted(Path("runs/video_decoder").glob("*/model.safetensors"), key=lambda path: path.stat().st_mtime)
    if cfg.decoder is None and not finished:
        raise InputError("This needs a trained decoder. Run video_decoder.py first, or set decoder to its run folder.")
    return cfg.decoder or finished[-1].parent


def preview(
    generator: VideoGenerator,
    prompter: Prompter,
    examples: list[str],
    cfg: Config,
    accelerator: Accelerator,
    picture: Path,
) -> None:
    if cfg.monitor.previews and accelerator.is_main_process:
        numbers = range(cfg.monitor.previews)
        texts = [examples[number % len(examples)] for number in numbers]
        latents = video.draw_clips(generator, prompter, texts, numbers, 0, (cfg.sampling, cfg.decoding), accelerator)
        video.save_sheet(picture, list(zip(texts, generator.decoder.codec.decode(latents), strict=True)))


def train(cfg: Config) -> VideoGenerator:
    """Train on the global codes of the clips in data.path, and return the generator with its decoder."""
    accelerator = toolkit.make_accelerator(cfg.run)
    video.diffusers_class("PixArtTransformer2DModel")  # report a missing extra before a missing decoder
    decoder, decoder_run = video.read_decoder(find_decoder(cfg), cfg.data)
    network, prompter = start_model(cfg, decoder)
    transformer = network.to(accelerator.device).transformer
    data = video.load_clips(cfg.data, decoder.spec.clip, accelerator, decoder.codec, prompter.conditions)
    if data.facts["training videos"] != decoder_run["facts"]["training videos"]:
        data.notes.append("warning: the decoder was trained on other videos, perhaps on some that are held out here.")
    loader, steps = toolkit.StepLoader(data.train, accelerator, cfg), cfg.total_steps(len(data.train))

    ema = EMA(transformer) if cfg.ema_decay else None
    exported = VideoGenerator(network.spec, decoder, ema.model).to(accelerator.device) if ema else network
    optimizer = video.make_optimizer(transformer, cfg.optimizer, cfg.batch_size)
    model, optimizer = accelerator.prepare(transformer, optimizer)

    examples = example_prompts(data, prompter)

    def review(run: Run) -> None:
        preview(exported, prompter, examples, cfg, accelerator, run.preview_path)
        run.show(run.preview_path)
        if val := data.val:
            evaluated = {"val_loss": exported} | ({"val_loss_raw": network} if ema else {})
            for name, each in evaluated.items():
                run.report(**{name: video.generator_loss(each, val, cfg.monitor.clips, accelerator)})

    facts = data.facts | {"video generator": network.spec.model_dump(mode="json"), "example prompts": examples}
    facts["decoder weights"] = video.weights_fingerprint(decoder)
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
        if video.weights_fingerprint(decoder) != facts["decoder weights"]:
            raise InputError("run.init_from was trained on another decoder's codes. Add run.init_skip='[decoder.*]'.")
        run.say(f"Decoder: {find_decoder(cfg)}\n{prompter.conditions.describe()}\n{data.describe()}")
        for step in run.steps():
            if step == 0:  # not before the run opens, as run.init_from would overwrite them with its own statistics
                video.measure_codes(data.train, network, exported)
            toolkit.scale_lr(optimizer, video.lr_factor(cfg.optimizer, step, steps))
            optimizer.zero_grad()
            for batch in loader.microbatches(loader.batch(step), model):
                loss = compute_loss(network, model, batch, cfg, accelerator)
                accelerator.backward(loss * batch.share)
                run.log(loss=loss)
            applied = toolkit.guarded_step(optimizer, accelerator, cfg.optimizer.max_grad_norm)
            if ema:  # EMA warm-up: the decay starts low, so that the initial weights are soon forgotten
                ema.update(applied, min(cfg.ema_decay, (2 + step) / (11 + step)))
            run.log(lr=optimizer.param_groups[0]["lr"])

            if run.every(cfg.eval_every, last=False):
                with run.interruptible():
                    review(run)
        review(run)
        run.suggest("generate")
    return exported


def load_model(cfg: Config, accelerator: Accelerator) -> tuple[VideoGenerator, Prompter, int]:
    """The generator in run.dir, which holds its own copy of the decoder, and the step of its weights."""
    generator = build_model(cfg, toolkit.trained_facts(cfg, "video generator")).to(accelerator.device).eval()
    step = toolkit.load_trained(generator, cfg, best=cfg.weights == "best")
    generator.check(cfg.sampling, cfg.decoding)
    return generator, Prompter(Conditions.of_run(cfg.condition, generator.spec.condition), generator.decoder), step


def generate(cfg: Config) -> Path:
    """Sample a clip for each prompt, into out: by default a folder in generated/ of the run."""
    accelerator = toolkit.make_accelerator(cfg.run)
    generator, prompter, step = load_model(cfg, accelerator)
    prompts = prompter.read(cfg.prompt, cfg.prompts, toolkit.trained_facts(cfg, "example prompts")["example prompts"])
    sampling = cfg.sampling, cfg.decoding
    return video.save_generations(
        generator, prompter, prompts, cfg.repeats, sampling, cfg.output, step, cfg.in_run(), cfg.out, accelerator
    )


def evaluate(cfg: Config) -> dict[str, dict[str, float]]:
    """Score generated clips beside real ones, into out: by default scores.json in the run folder."""
    accelerator = toolkit.make_accelerator(cfg.run)
    generator, prompter, step = load_model(cfg, accelerator)
    decoder, out = generator.decoder, video.scores_file(cfg.run.dir, cfg.out)
    data = video.load_clips(cfg.data, decoder.spec.clip, accelerator, decoder.codec, prompter.conditions)
    data.check_held_out(toolkit.trained_facts(cfg, "training videos")["training videos"])
    sampling, sheet = (cfg.sampling, cfg.decoding), out.with_name(f"{out.stem}-clips.png")
    scores = video.generation_scores(
        generator, prompter, data, cfg.clips, cfg.output.seed, sampling, accelerator, sheet
    )
    if accelerator.is_main_process:
        toolkit.keep_scores(cfg.run.dir, "clips", scores, cfg)
        print(f"{data.describe()}\n{video.save_scores(out, scores, step)}, and all generated clips in {sheet}")
    return scores


def make_predictor(cfg: Config, model: VideoGenerator, facts: dict[str, Any]) -> "video.Predictor":
    """What a run from `toolkit.load_run` generates with."""
    prompter = Prompter(Conditions.of_run(cfg.condition, model.spec.condition), model.decoder)
    sampling = cfg.sampling, cfg.decoding
    return video.Predictor(model, prompter, facts["example prompts"], sampling, cfg.output, cfg.run.precision)


if __name__ == "__main__":
    toolkit.main(train, generate, evaluate)
