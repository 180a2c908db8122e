"""What the recipes choose from the encoder and the data, and what trained weights hand on."""

import csv
import json
import resource
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image

from recipes import byol, classify, mae, puzzle
from tests.pretraining.folders import train, verb, write_images
from tests.pretraining.shards import samples, write_tar
from toolkit import InputError, pretraining
from toolkit.training.checkpoints.weights import read_weights
from toolkit.training.config.layers import load_config

NODATA = [(42113, "s", 0, "-9999", True)]


def rates(recipe, words, name, rms=0.02):
    """Of the encoder's last weight, and of the model's. Without `rms`, the weights are random."""
    cfg = load_config(recipe.Config, [*words.split(), f"encoder.name={name}", "encoder.size=32"])
    source = pretraining.open_source(cfg.encoder)
    with torch.device("meta"):
        encoder = pretraining.make_encoder(cfg.encoder, source, "all")
        model = torch.nn.Sequential(encoder, torch.nn.Linear(1, 1))
    encoder.pretrained, encoder.spec = bool(rms), replace(encoder.spec, weight_rms=rms)
    groups = pretraining.make_optimizer(model, encoder, cfg.optimizer, cfg.batch_size).param_groups
    found = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    return pytest.approx([found[[*part.parameters()][-1]] for part in model])


def test_rates_suit_the_kind_of_encoder_unless_one_is_set():
    small, base = "vit_small_patch16_224", "vit_base_patch16_224"
    assert rates(classify, "", small) == [2e-5, 3e-3]
    assert rates(classify, "finetune.yaml", base) == [3e-5, 1e-3]
    assert rates(classify, "", base, rms=None) == [1.5e-4, 3e-3]
    assert rates(classify, "", "resnet18") == [2e-4, 3e-3]
    assert rates(classify, "", "resnet18", rms=0.5) == [3e-3, 3e-3]
    assert rates(classify, "", "mini_vit") == [3e-3, 3e-3]
    assert rates(classify, "optimizer.lr=0.01", small) == [0.01, 0.01]
    assert rates(mae, "cifar10.yaml", small) == [2e-5, 2e-3]
    assert rates(puzzle, "", small) == [2e-5, 2.5e-3]
    assert rates(byol, "", small) == [2e-5, 5e-4]


def test_the_rate_follows_the_weights_that_a_run_began_with_even_when_they_have_gone(capsys):
    network = timm.create_model("resnet10t")
    for kernel in (each for each in network.parameters() if each.ndim > 1):
        kernel.data = 0.005 * torch.randn_like(kernel).sign()
    timm.models.save_for_hf(network, "published", safe_serialization=True)
    write_images()
    words = ["data.path=data", "encoder.name=published", "encoder.size=32", "steps=3", "batch_size=4", "run.dir=a"]
    classify.train(load_config(classify.Config, [*words, "optimizer.lr=0.1", "run.stop_at_step=2"]))
    shutil.rmtree("published")
    classify.train(load_config(classify.Config, ["run.dir=a", "optimizer.lr=null", "run.allow_changes=true"]))
    assert "Peak learning rate: 5e-05 for the encoder" in capsys.readouterr().out


def test_dinov2_takes_the_size_at_which_it_is_evaluated():
    settings = pretraining.EncoderSettings(name="vit_small_patch14_dinov2")
    with torch.device("meta"):
        assert pretraining.make_encoder(settings, pretraining.open_source(settings), "all").grid == (16, 16)


def write_sides(names):
    """A bright left or right half."""
    generator = np.random.default_rng(0)
    for split, count in (("train", 6), ("val", 4)):
        for side, name in enumerate(names):
            Path("data", split, name).mkdir(parents=True)
            for index in range(count):
                pixels = generator.integers(50, size=(16, 16), dtype=np.uint8)
                pixels[:, 8 * side : 8 * side + 8] += 200
                Image.fromarray(pixels).save(f"data/{split}/{name}/{index}.png")


@pytest.mark.parametrize(
    ("recipe", "names"), [(classify, ("LeftArrow", "RightArrow")), (byol, ("kidney_l", "kidney_r"))]
)
def test_classes_that_name_a_side_are_not_mirrored(recipe, names, monkeypatch):
    def checked(pixels, *arguments, random_view=recipe.random_view):
        views = random_view(pixels, *arguments)
        before, after = (
            each[..., :8].float().mean((1, 2, 3)) - each[..., 8:].float().mean((1, 2, 3)) for each in (pixels, views)
        )
        mirrored.extend((before * after < 0).tolist())
        return views

    write_sides(names)
    mirrored = []
    monkeypatch.setattr(recipe, "random_view", checked)
    plain = "view.crop_area=1" if recipe is classify else "first_view.crop_area=1 second_view.crop_area=1"
    train(recipe, f"steps=4 run.dir=a {plain}" + " second_view.solarize=0" * (recipe is byol))
    assert len(mirrored) >= 16 and not any(mirrored)
    assert f"{names[0]} names a side" in Path("a/train.log").read_text()


def write_bands(root, scale=1, gap=0):
    generator = np.random.default_rng(0)
    for split in ("train", "val"):
        for name, level in (("dim", 1000), ("lit", 1100)):
            Path(root, split, name).mkdir(parents=True)
            for index in range(4):
                band = np.float32(generator.normal(level, 30, (16, 16)))
                band[:, 8:] *= scale
                band[:, :gap] = -9999
                tifffile.imwrite(f"{root}/{split}/{name}/{index}.tif", band, extratags=NODATA)


def facts(run):
    return read_weights(Path(run))[1]["facts"]


@pytest.mark.filterwarnings("ignore:.*window")
def test_init_from_keeps_the_window_and_one_that_hides_the_images_is_asked_about():
    write_bands("data")
    write_bands("brighter", scale=2)
    train(classify, "steps=1 run.dir=a")
    train(classify, "steps=1 run.dir=b data.path=brighter run.init_from=a")
    assert (spec := facts("b")["encoder"]).pop("weight_rms") > 0  # only b began with trained weights
    assert spec == facts("a")["encoder"] and facts("b")["intensity"] == facts("a")["intensity"]
    for path in Path("brighter").rglob("*.tif"):
        tifffile.imwrite(path, 5 * tifffile.imread(path))
    with pytest.raises(InputError, match="keep_window=false"):
        train(classify, "steps=1 data.path=brighter run.init_from=a")


def test_init_from_keeps_each_class_with_its_row_of_the_head():
    write_images(splits=(("train", 2),))
    train(classify, "steps=1 run.dir=a")
    for name, color in enumerate(("red", "green", "blue")):
        write_tar(f"shards/{name}.tar", samples([(Path(f"data/train/{color}/0.png").read_bytes(), name)] * 2))
    Path("shards/classnames.txt").write_text("red\ngreen\nblue")
    train(classify, "steps=1 run.dir=b data.path=shards run.init_from=a")
    assert facts("b")["classes"] == ["blue", "green", "red"]
    shutil.move("data/train/red", "data/train/amber")
    with pytest.raises(InputError, match=r"tells blue, green, red.*init_skip"):
        train(classify, "steps=1 run.init_from=a")
    train(classify, "steps=1 run.dir=c run.init_from=a run.init_skip=[head.*]")
    assert facts("c")["classes"] == ["amber", "blue", "green"]


@pytest.mark.parametrize(("recipe", "normalize"), [(mae, False), (puzzle, True)])
def test_missing_values_are_neutral_inputs_and_no_targets(recipe, normalize, monkeypatch):
    def checked(encoder, images, predicted, *arguments, compute_loss=recipe.compute_loss):
        assert encoder.standardize(images)[..., :5].abs().max() < 1e-3
        changed = pretraining.unpatchify(predicted.detach(), 4, 4).clone()
        changed[..., :5] = 100
        loss = compute_loss(encoder, images, predicted, *arguments)
        assert compute_loss(encoder, images, pretraining.patchify(changed, 4), *arguments).equal(loss)
        losses.append(loss.detach())
        return loss

    write_bands("data", gap=5)
    losses = []
    monkeypatch.setattr(recipe, "compute_loss", checked)
    views = "view.crop_area=1 view.crop_aspect=1 view.flip_horizontal=0"
    train(recipe, f"steps=1 run.dir=a {views} normalize_pixels={normalize}")
    assert len(losses) > 1 and torch.cat(losses).min() > 0.3


def test_patch_statistics_of_known_values():
    mean, deviation = pretraining.patch_statistics(torch.tensor([1.0, 3, 99]), torch.tensor([True, True, False]))
    assert (float(mean), float(deviation)) == pytest.approx((2, 2**0.5))


def test_results_for_other_images_get_files_of_their_own():
    write_images()
    train(classify, "steps=1 run.dir=a")
    for images in ("data/val/red", "data/train/red", "data/val/red"):
        for name in ("predict", "embed"):
            verb(classify, name, f"run.dir=a images={images}")
    for images in ("data/val", "data/train"):
        verb(classify, "evaluate", f"run.dir=a images={images}")
    for number, count in (("", 3), ("-2", 4)):
        assert len(list(csv.DictReader(Path(f"a/predictions{number}.csv").read_text().splitlines()))) == count
        assert len(np.load(f"a/features{number}.npz")["names"]) == count
        assert json.loads(Path(f"a/scores-images{number}.json").read_text())["classes"]["red"]["images"] == count
    assert not list(Path("a").glob("*-3.*"))
    with pytest.raises(InputError, match="data/val/red of another command"):
        verb(classify, "predict", "run.dir=a images=data/val/blue out=a/predictions.csv")


def test_evaluate_refuses_other_classes_for_the_same_images():
    write_images()
    train(classify, "steps=1 run.dir=a")
    Path("other.csv").write_text("".join(f"{path},{path.stem}x\n" for path in Path("data").rglob("*.png")))
    with pytest.raises(InputError, match="not the run's"):
        verb(classify, "evaluate", "run.dir=a data.labels=other.csv")


@pytest.mark.parametrize("kind", ["encoder", "timm"])
def test_an_export_that_does_not_fit_the_disk_is_an_input_error(kind, monkeypatch):
    write_images()
    train(classify, "steps=1 run.dir=a")
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # the limit would cut a first import's .pyc short
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**14, limits[1]))
    try:
        with pytest.raises(InputError, match=r"model\.safetensors"):
            verb(classify, "export", f"run.dir=a export.format={kind}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
