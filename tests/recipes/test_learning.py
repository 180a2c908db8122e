"""Short runs of the recipes beat a trivial baseline, on data that they were not trained on."""

from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from scipy.spatial import KDTree

from recipes import byol, frame_vae, mae, ndsdf, puzzle, video_decoder, video_generator
from tests.helpers import summary
from tests.pretraining import folders as images
from tests.surface import pole
from tests.video import folders as clips
from toolkit.images.video import write_video
from toolkit.training.config.layers import load_config


def write_stripes(period=16, tint=0):
    """Rows or columns, of any phase. Each picture's colour is shifted by up to `tint` of their amplitude of 100."""
    generator, pictures = np.random.default_rng(0), {}
    for split, count in (("train", 32), ("val", 32)):
        for name, position in zip(("rows", "columns"), np.mgrid[:16, :16], strict=True):
            Path("data", split, name).mkdir(parents=True)
            for index in range(count):
                wave = 128 + (100 - tint) * np.sin(2 * np.pi * (position / period + generator.random()))
                picture = (wave[..., None] + tint * generator.uniform(-1, 1, 3)).astype(np.uint8)
                Image.fromarray(picture).save(f"data/{split}/{name}/{index}.png")
                pictures.setdefault(split, []).append(picture)
    return torch.tensor(np.array(pictures["val"])).permute(0, 3, 1, 2) / 255


def write_moving_bars():
    """A bar of any grey that moves down or across."""
    generator, frames = np.random.default_rng(0), {}
    for split, count in (("train", 6), ("val", 2)):
        for name, position in zip(("down", "across"), np.mgrid[:16, :16], strict=True):
            for index in range(count):
                grey = generator.integers(170, 240)
                clip = [
                    np.where(position // 3 == k, grey, 30).astype(np.uint8)[..., None].repeat(3, 2) for k in range(4)
                ]
                write_video(Path("data", split, name, f"{index}.mp4"), clip, 8)
                frames.setdefault(split, []).extend(clip)
    return np.array(frames["val"]) / 255


@pytest.mark.parametrize(
    ("recipe", "tint", "words"), [(mae, 0, "mask_ratio=0.5 optimizer.lr=0.1"), (puzzle, 80, "curriculum.ratio=0.5")]
)
def test_an_autoencoder_restores_patches_better_than_any_constant_picture(recipe, tint, words):
    held_out = write_stripes(tint=tint)
    sizes = "steps=250 batch_size=16 encoder.width=32 decoder.width=32 view.crop_area=1"
    encoder = images.train(recipe, f"{sizes} {words} run.dir=a").encoder
    constant = encoder.standardize(held_out).var(0, correction=0).mean().item()
    assert summary("a")["metrics"]["val_loss"] < 0.5 * constant


def test_byol_separates_classes_that_neither_pixels_nor_random_features_do():
    write_stripes(period=8, tint=75)
    views = " ".join(
        f"{n}_view.{key}" for n in ("first", "second") for key in ("crop_area=0.5", "jitter=1", "grey=0.5")
    )
    images.train(byol, f"steps=200 batch_size=32 hidden_width=64 optimizer.lr=0.05 {views} first_view.blur=0 run.dir=a")
    found = summary("a")["metrics"]
    assert found["knn"] > max(found["knn_pixels"], found["knn_untrained"]) + 0.1


def test_the_frame_autoencoder_beats_the_mean_frame():
    held_out = write_moving_bars()
    clips.train(frame_vae, "steps=100 optimizer.warmup_steps=0 monitor.clips=16 run.dir=a")
    assert summary("a")["metrics"]["val_psnr"] > -10 * np.log10(held_out.var(0).mean()) + 4


def test_the_decoder_beats_a_cross_fade_and_the_generator_draws_the_class_asked_for():
    write_moving_bars()
    words = "steps=200 condition_dropout=0.05 auxiliary_warmup_fraction=0.5 decoding.steps=4"
    clips.train(video_decoder, f"{words} run.dir=decoder")
    scores = clips.verb(video_decoder, "evaluate", "run.dir=decoder")
    assert scores["sampled"]["psnr"] > max(scores[name]["psnr"] for name in ("mean_frame", "cross_fade")) + 3
    assert scores["sampled"]["loss"] < 0.6 * min(scores[name]["loss"] for name in ("wrong_position", "wrong_code"))

    clips.train(video_generator, "steps=200 batch_size=8 sampling.steps=8 decoding.steps=4 run.dir=a")
    scores = clips.verb(video_generator, "evaluate", "run.dir=a clips=16")
    assert scores["generated"]["accuracy"] > 0.85 and scores["chance"]["accuracy"] == 0.5


@pytest.mark.parametrize("deflects", [True, False])
def test_deflection_recovers_a_pole_that_the_priors_lack(deflects):
    """Half way, the priors grow strong. Without a deflection field they then flatten what the photos have built."""
    words = f"""
        data.path={pole.write_room("scene")} deflection.enabled={deflects} steps=500 rays_per_image=32
        loss.depth=[0.5,0.6,0,0.1] loss.normal=[0.5,0.6,0.002,0.5] loss.aligned_depth=0 loss.color=1
        loss.smoothness=0 loss.eikonal=0.001 density.final_beta=0.02 radiance.width=8 radiance.code_size=0
        grid.levels=6 grid.finest=96 grid.log2_rows=13 sampler.cached.resolution=32 optimizer.kind=lazy_adamw
        loss.thin_parts=0 loss.patch=0 mesh.resolution=64 run.threads=1 run.trackers=[] run.dir=a"""
    ndsdf.train(load_config(ndsdf.Config, words.split()))
    axis = pole.FOOT + np.linspace(0.2, 0.9, 30)[:, None] * [0, 0, pole.HEIGHT]
    recall = np.mean(KDTree(trimesh.load("a/mesh.ply").vertices).query(axis)[0] < 2 * pole.RADIUS)
    assert recall > 0.8 if deflects else recall < 0.4, recall
