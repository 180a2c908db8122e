"""Small folders of clips, a tiny Stable Diffusion, and quick runs of the three recipes."""

import json
import string
from pathlib import Path

import numpy as np

from toolkit.images import write_image
from toolkit.images.video import write_video
from toolkit.training.config.layers import load_config
from toolkit.video import DataSettings
from toolkit.video.data.listing import list_videos

COMMON = "data.path=data data.cache_dir=cache batch_size=4 run.threads=1 run.trackers=[]"
COMMON += " monitor.previews=0 monitor.clips=4"
TINY = {
    "frame_vae": f"{COMMON} clip.size=16 widths=[8,8,8]",
    "video_decoder": f"{COMMON} clip.size=16 clip.frames=4 encoder.key_frames=2 encoder.widths=[8] unet.widths=[8,16] "
    "unet.context_width=8 auxiliary_warmup_fraction=0.25 condition_dropout=0.3 decoding.steps=2 "
    "optimizer.warmup_steps=0",
    "video_generator": f"{COMMON} decoder=decoder transformer.width=16 transformer.depth=1 sampling.steps=2 "
    "decoding.steps=2 optimizer.warmup_steps=0",
}


def touch(*names):
    for name in names:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).touch()


def listed(field, **settings):
    return {video.name: getattr(video, field) for video in list_videos(DataSettings(path="data", **settings))[0]}


def ramp(frames, side=16):
    """Frame k is a grey of 10 k."""
    return [np.full((side, side, 3), 10 * index, np.uint8) for index in range(frames)]


def write_frames(folder, frames):
    for index, frame in enumerate(frames):
        write_image(Path(folder, f"{index}.png"), frame)


def write_clips():
    """A picture of noise that rolls down or across."""
    generator = np.random.default_rng(0)
    for split, count in (("train", 2), ("val", 1)):
        for axis, name in enumerate(("down", "across")):
            for index in range(count):
                picture = generator.integers(256, size=(4, 4, 3), dtype=np.uint8).repeat(4, 0).repeat(4, 1)
                frames = [np.roll(picture, 2 * step, axis) for step in range(6)]
                write_video(Path("data", split, name, f"{index}.mp4"), frames, 8)


def write_stable_diffusion(folder="sd"):
    """Random weights in the layout and the classes of the real one."""
    import diffusers
    import transformers

    diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[8, 8],
        norm_num_groups=4,
    ).save_pretrained(f"{folder}/vae")
    diffusers.UNet2DConditionModel(
        block_out_channels=[8, 8, 16, 16],
        layers_per_block=1,
        cross_attention_dim=12,
        norm_num_groups=4,
        attention_head_dim=2,
    ).save_pretrained(f"{folder}/unet")
    diffusers.DDPMScheduler().save_pretrained(f"{folder}/scheduler")
    words = [*string.ascii_lowercase, *(f"{c}</w>" for c in string.ascii_lowercase), "<|startoftext|>", "<|endoftext|>"]
    Path(folder, "tokenizer").mkdir()
    Path(folder, "tokenizer/vocab.json").write_text(json.dumps({word: index for index, word in enumerate(words)}))
    Path(folder, "tokenizer/merges.txt").write_text("#version: 0.2\n")
    Path(folder, "tokenizer/tokenizer_config.json").write_text('{"tokenizer_class": "CLIPTokenizer"}')
    config = transformers.CLIPTextConfig(
        vocab_size=54,
        hidden_size=12,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=52,
        eos_token_id=53,
    )
    transformers.CLIPTextModel(config).save_pretrained(f"{folder}/text_encoder")


def configure(recipe, words, base=None):
    base = TINY[recipe.__name__.rpartition(".")[2]] if base is None else base
    return load_config(recipe.Config, f"{base} {words}".split())


def train(recipe, words, base=None):
    return recipe.train(configure(recipe, words, base))


def verb(recipe, name, words):
    return getattr(recipe, name)(load_config(recipe.Config, words.split(), trained=True))
