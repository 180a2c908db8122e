import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn import metrics

from recipes import segment
from tests.helpers import ROOT, assert_identical, fork, metric_rows, summary, weights
from tests.segmentation.files import TINTS, blocks, grey, save, with_palette, write_pairs
from toolkit import InputError, average_norm_statistics, make_accelerator, segmentation
from toolkit.training.checkpoints.tensor_index import read_part
from toolkit.training.config.layers import load_config, read_settings_file
from toolkit.training.settings import flatten

SCRIPT = "recipes/segment.py"
TINY = "model.kind=upernet model.backbone=test_resnet model.pretrained=false model.width=0.05 batch_size=4"
TINY += " data.path=data data.val_names=[4,5,6] run.threads=1 run.trackers=[]"


def train(words, base=TINY):
    return segment.train(load_config(segment.Config, f"{base} {words}".split()))


def verb(function, words):
    return function(load_config(segment.Config, words.split(), trained=True))


@pytest.fixture
def no_pictures(monkeypatch):
    """Drawing takes longer than these runs train."""
    monkeypatch.setattr(segmentation, "save_overlays", lambda *arguments: None)
    monkeypatch.setattr(segmentation.evaluation, "save_confusion", lambda path, scores: path.touch())


def test_from_a_folder_to_scores_and_masks(capsys):
    values = np.array([0, 5, 9])
    write_pairs(count=7, encode=lambda labels: with_palette(values[labels], dict(zip(values, TINTS, strict=False))))
    odd, exif = blocks(9, size=(350, 525))[:44, :66].repeat(8, 0).repeat(8, 1)[:350, :525], Image.Exif()
    exif[0x0112] = 6
    save("new/deep/$a_b$.jpg", np.rot90(TINTS[odd]).copy(), exif=exif)
    verb(segment.inspect, "data.path=data out=look.png")
    assert "33.33%" in capsys.readouterr().out and Image.open("look.png").width > 1000

    train("steps=60 run.dir=a data.size=64 optimizer.lr=0.02 preview_images=new data.class_names=[_a,$\\b$,c]")
    assert summary("a")["metrics"]["val_mean_iou"] > 0.8
    assert "layers with weights" in Path("a/train.log").read_text().splitlines()[2]
    assert Image.open("a/previews/step-00000060/deep/$a_b$.jpg").size == (525, 350)
    scores = verb(segment.evaluate, "run.dir=a")
    assert scores.means["mean_iou"] == summary("a")["metrics"]["val_mean_iou"]
    assert {path.name for path in Path("a/evaluation/val").glob("[!.]*")} == {
        "scores.json",
        "confusion.png",
        "overlays.png",
    }
    with pytest.raises(InputError, match="no test split, only train and val"):
        verb(segment.evaluate, "run.dir=a split=test")

    verb(segment.predict, "run.dir=a images=data/images predict.overlays=false out=p")
    pixels = [np.ravel([Image.open(f"{root}/masks/{k}.png") for k in (4, 5, 6)]) for root in ("data", "p")]
    assert scores.means["mean_iou"] == pytest.approx(metrics.jaccard_score(*pixels, average="macro"))
    assert not Path("p/overlays").exists()
    with pytest.raises(InputError, match="predict did not write"):
        verb(segment.predict, "run.dir=a images=data/images out=data")

    shutil.rmtree("data")
    Path("new/broken.png").write_text("x")
    for _ in range(2):  # its own results inside the folder are not taken for input
        with pytest.raises(InputError, match=r"(?s)^1 masks are in.*broken.png"):
            verb(segment.predict, "run.dir=a images=new out=new/results predict.tta=true")
    mask = Image.open("new/results/masks/deep/$a_b$.png")
    assert (mask.mode, mask.size) == ("P", (525, 350)) and (np.array(mask) == values[odd]).mean() > 0.7
    expected = TINTS[odd] // 2 + np.array(mask.convert("RGB")) // 2
    assert np.abs(np.array(Image.open("new/results/overlays/deep/$a_b$.jpg"), int) - expected).mean() < 3


def test_each_setting_of_the_step_acts(no_pictures):
    write_pairs(count=7)
    changes = [
        "",
        "loss.cross_entropy=0.2",
        "loss.dice=0",
        "loss.bce=1",
        "loss.class_weights=[1,2,3]",
        "optimizer.kind=adam",
        "optimizer.kind=sgd",
        "optimizer.momentum=0.5",
        "optimizer.schedule=cosine",
        "optimizer.first_batch_size=2",
        "augment.enabled=false",
        "augment.multi_scale=true",
        "data.fit=crop",
        "ema_decay=0",
        "ema_ramp_steps=0",
    ]
    results = [train(f"steps=3 data.size=64 {change}").head[1].weight for change in changes]
    assert [change for change, result in zip(changes, results, strict=True) if result.equal(results[0])] == [""]


def test_only_a_pretrained_backbone_gets_the_lower_rate(no_pictures):

    write_pairs(count=7)
    original = timm.create_model("test_resnet")
    timm.models._hub.save_for_hf(original, "saved", safe_serialization=True)
    frozen = "steps=2 model.backbone=saved optimizer.backbone_lr_factor=0"
    assert_identical(
        train(f"{frozen} model.pretrained=true").backbone.network.conv1[0].weight, original.conv1[0].weight
    )
    first, second = (train(f"{frozen} optimizer.lr={lr}").backbone.network.conv1[0].weight for lr in (0.1, 0.2))
    assert not first.equal(second)

    train(f"{frozen} run.dir=a")
    shutil.rmtree("saved")
    assert verb(segment.evaluate, "run.dir=a").images == 3


@pytest.mark.parametrize(("name", "factor"), [("test_resnet", 0.3), ("test_vit", 0.01)])
def test_a_pretrained_transformer_gets_a_lower_rate_than_a_resnet(name, factor):
    network = torch.nn.Sequential(timm.create_model(name), torch.nn.Linear(1, 1))
    optimizer = segmentation.make_optimizer(network, segmentation.OptimizerSettings(lr=1), 8, network[0])
    assert {group["lr"] for group in optimizer.param_groups} == {1, factor}


@pytest.mark.parametrize("kind", ["", "model.kind=u2net model.backbone=resnet18.a1_in1k"])
def test_earlier_weights_follow_their_classes_to_other_places(kind, no_pictures):
    write_pairs(count=7)
    write_pairs("more/images", "more/masks", 7, classes=4)
    before = train(f"{kind} steps=2 run.dir=a data.class_names=[sky,road,car] optimizer.warmup_steps=0")
    still = f"{kind} steps=1 run.init_from=a optimizer.lr=1e-30 ema_ramp_steps=0 ema_decay=0.9999999"
    images = torch.rand(1, 3, 32, 32)
    for words, places in (
        ("data.class_names=[car,sky,road]", [1, 2, 0]),
        ("data.path=more data.class_names=[Road,tree,car,sky]", [3, 0, 2]),
    ):
        torch.testing.assert_close(
            train(f"{still} {words}")(images)[0][:, places], before(images)[0], atol=1e-4, rtol=0
        )


def test_the_run_keeps_the_augmentation_that_was_chosen_for_its_data(no_pictures):
    write_pairs(count=7)
    train("steps=1 run.dir=a data.class_names=[none,left_arm,right_arm]")
    assert "flip_horizontal=0 (the class left_arm names a side)" in Path("a/train.log").read_text()
    cfg = load_config(segment.Config, ["run.dir=a", "predict.tta=true"], trained=True)
    assert cfg.augment.flip_horizontal == 0 and cfg.augment.brightness == 0.1
    assert segment.load_model(cfg, make_accelerator(cfg.run))[0].extra_views == [(0.83, []), (0.67, [])]


def test_a_mask_is_replaced_only_for_the_same_image(no_pictures):
    write_pairs(count=7)
    train("steps=1 run.dir=a")
    save("monday/scan.png", TINTS[blocks(0)])
    save("tuesday/scan.png", TINTS[blocks(1, size=(16, 16))])
    shutil.copytree("monday", "copy")
    Path("copy/other.dcm").touch()
    verb(segment.predict, "run.dir=a images=monday out=p")
    with pytest.warns(UserWarning, match="not read: other.dcm"):
        verb(segment.predict, "run.dir=a images=copy out=p predict.tta=true")
    with pytest.raises(InputError, match=r"scan.png was predicted for another image than .*tuesday"):
        verb(segment.predict, "run.dir=a images=tuesday out=p")
    assert Image.open("p/masks/scan.png").size == (32, 24)
    for path in Path("p").glob("*/scan.*"):
        path.unlink()
    verb(segment.predict, "run.dir=a images=tuesday out=p")
    assert Image.open("p/masks/scan.png").size == (16, 16)


def test_other_data_is_scored_in_full_and_a_changed_split_is_refused(no_pictures, capsys):
    write_pairs(count=7)
    train("steps=1 run.dir=a")
    write_pairs("new/a", "new/b", 9, lambda labels: grey(np.array([0, 1, 255])[labels]))
    Path("new/b/8.png").unlink()
    Path("data/images/0.png").write_text("a broken training image is not in the way")
    assert verb(segment.evaluate, "run.dir=a").images == 3
    Path("data/images/0.png").unlink()
    with pytest.raises(InputError, match=r"not the files that the run divided.*images"):
        verb(segment.evaluate, "run.dir=a")

    shutil.rmtree("data")
    words = "run.dir=a images=new/a masks=new/b"
    with pytest.raises(InputError, match=r"hold 255.*ignore_stray=true"):
        verb(segment.evaluate, words)
    assert verb(segment.evaluate, f"{words} data.ignore_stray=true").confusion.sum(1).tolist() == [2048, 2048, 0]
    assert "8.png. No mask has the same name" in capsys.readouterr().out
    saved = [json.loads(Path(f"a/evaluation/{name}/scores.json").read_text()) for name in ("val", "other")]
    assert [entry["images"] for entry in saved] == [3, 8] and saved[1]["settings"]["data"]["ignore_stray"]


def test_deep_supervision_sums_all_outputs():
    labels, outputs = torch.randint(3, (2, 4, 4)), list(torch.randn(7, 2, 3, 4, 4))
    arguments = segmentation.Target.from_labels(labels, 3), torch.ones(3), torch.ones(2), segment.LossSettings(dice=0)
    expected = sum(torch.nn.functional.cross_entropy(logits, labels) for logits in outputs)
    torch.testing.assert_close(segment.compute_losses(outputs, *arguments), {"cross_entropy": expected})


def test_the_ramped_average_is_what_is_exported(no_pictures):
    decays = [segment.ema_decay(segment.Config(ema_ramp_steps=2000), k) for k in (100, 1000, 2000, 10_000)]
    assert decays == pytest.approx([0.0488, 0.3934, 0.6321, 0.9932], abs=6e-5)
    write_pairs(count=7)
    train("epochs=2 run.dir=a ema_ramp_steps=2 run.checkpoint_every=1")
    first = load_file("a/checkpoints/step-00000001/export.safetensors")
    live, decay = read_part(Path("a/checkpoints/step-00000002"), "model"), 0.9999 * (1 - np.exp(-1))
    for name in ("head.1.weight", "fuse.norm.running_var"):
        assert not first[name].allclose(live[name])
        torch.testing.assert_close(weights("a")[name], torch.lerp(live[name], first[name], decay))


def test_the_best_checkpoint_is_kept_and_used(no_pictures, monkeypatch):
    write_pairs(count=7)
    with monkeypatch.context() as patch:
        hits = iter([1, 9, 3, 2])
        scripted = lambda *_: segmentation.Scores(np.ones((3, 3), int) + np.diag([next(hits)] * 3), tuple("012"), 3)  # noqa: E731
        patch.setattr(segmentation, "score_split", scripted)
        train("steps=4 eval_every=1 run.dir=a run.keep_last=1")
    assert sorted(path.name[-1] for path in Path("a/checkpoints").glob("step-*")) == ["2", "4"]
    for choice, step in (("best", 2), ("last", 4)):
        verb(segment.evaluate, f"run.dir=a weights={choice} out={choice}")
        assert json.loads(Path(choice, "scores.json").read_text())["step"] == step


@pytest.mark.parametrize("words", ["model.kind=u2net model.backbone=resnet18.a1_in1k", "optimizer.kind=sgd"])
def test_resume_is_exact_and_validation_leaves_training_alone(words, no_pictures):
    write_pairs(count=7, size=(40, 56))
    words += " steps=6 data.fit=crop data.size=32 data.rare_crops=0.5 data.crop_zoom=1.5 augment.multi_scale=true"
    words += " optimizer.schedule=one_cycle optimizer.first_batch_size=1 microbatch_size=3"
    train(f"{words} run.dir=straight")
    train(f"{words} run.dir=a run.stop_at_step=3 eval_every=2 data.cache_gb=0")
    shutil.move("data", "moved")
    train(f"{words} run.dir=a data.path=moved run.workers=1")
    assert_identical(weights("a"), weights("straight"))
    save("moved/masks/0.png", grey(blocks(0, 2, (40, 56))))
    with pytest.raises(InputError, match="the data's training pixels"):
        train(f"{words} run.dir=a data.path=moved")


def test_a_stop_cuts_the_last_validation_short_and_the_resume_makes_up_for_it(no_pictures, monkeypatch):
    write_pairs(count=7)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(segmentation.Segmenter, "of_each", lambda *arguments: signal.raise_signal(signal.SIGTERM))
        train("steps=2 run.dir=a")
    assert (summary("a")["status"], summary("a")["step"]) == ("stopped", 2)
    assert "val_mean_iou" not in summary("a")["metrics"]
    train("steps=2 run.dir=a")
    assert metric_rows("a")[-1]["val_mean_iou"] > 0


def test_two_processes_resume_exactly_and_count_each_image_once(no_pictures):
    write_pairs(count=7)
    words = f"{TINY} steps=5 microbatch_size=1 data.size=64 run.checkpoint_every=2 run.keep_last=3".split()
    words += ["optimizer.kind=sgd", "loss.class_weights=[1,3,9]"]  # Adam would hide a wrongly scaled gradient
    fork(SCRIPT, *words, "run.dir=straight", processes=2)
    fork(SCRIPT, "run.resume=straight/checkpoints/step-00000002", "run.dir=a", processes=2)
    assert_identical(weights("a"), weights("straight"))
    assert summary("a")["processes"] == 2
    confusion = json.loads(Path("a/evaluation/final/scores.json").read_text())["confusion"]
    assert np.sum(confusion) == 3 * 24 * 32 and confusion == verb(segment.evaluate, "run.dir=a").confusion.tolist()

    # With microbatches of one, only the running statistics depend on the layout: they are the mean over processes.
    train(" ".join([*words, "run.dir=one"]))
    torch.testing.assert_close(weights("a")["fuse.conv.weight"], weights("one")["fuse.conv.weight"], atol=1e-5, rtol=0)


def test_norm_statistics_become_their_mean_over_processes():
    class TwoProcesses:
        num_processes = 2

        def reduce(self, values, reduction):
            return {"mean": (values + 3) / 2}[reduction]

    model = torch.nn.Sequential(torch.nn.BatchNorm2d(2), torch.nn.InstanceNorm2d(3, track_running_stats=True))
    average_norm_statistics(model, TwoProcesses())
    assert [(norm.running_mean.unique().item(), norm.running_var.unique().item()) for norm in model] == [(1.5, 2)] * 2


def test_the_built_in_data_and_a_run_without_validation(no_pictures):
    train("steps=1 batch_size=1 model.width=0.1 run.dir=a", base="run.threads=1")
    assert list(json.loads(Path("a/evaluation/final/scores.json").read_text())["classes"])[1] == "disc"
    write_pairs()
    train("steps=1 data.val_names=[] data.val_fraction=0 run.dir=b")
    verb(segment.predict, "run.dir=b images=data/images/0.png")
    assert Image.open("b/predictions/masks/0.png").size == (32, 24)
    for out, message in (("b/predictions", "masks of other classes"), ("one.png", "Name a folder")):
        with pytest.raises(InputError, match=message):
            verb(segment.predict, f"run.dir=a images=data/images out={out}")


@pytest.mark.parametrize("preset", sorted((ROOT / "configs/segment").iterdir()), ids=lambda path: path.name)
def test_presets_hold_only_what_differs_from_the_defaults(preset):

    cfg, defaults = (flatten(c.model_dump()) for c in (load_config(segment.Config, [str(preset)]), segment.Config()))
    assert [key for key in read_settings_file(preset) if cfg[key] == defaults[key]] == []


@pytest.mark.parametrize(
    ("function", "words", "message"),
    [
        (segment.train, "loss.cross_entropy=0 loss.dice=0", "all terms have weight 0"),
        (segment.train, "model.backbone=resnet50", "Net has no backbone"),
        (segment.train, "optimizer.kind=lion", "'sgd', 'adam' or 'adamw'"),
        (segment.train, "preview_images=nowhere", "does not exist"),
        (segment.train, "augment.warp_degrees=30", "does nothing while augment.warp is 0"),
        (segment.train, "loss.cross_entropy=0 loss.class_weights=sqrt", "act on the cross-entropy"),
        (segment.train, "data.mask_threshold=9 data.ignore_index=128", "leave out ignore_index"),
        (segment.predict, "", "Set images"),
        (segment.evaluate, "", "needs a trained run"),
    ],
)
def test_refusals(function, words, message):
    with pytest.raises(InputError, match=message):
        verb(function, words)


def test_a_loss_on_a_ninth_of_the_pixels_learns_all_of_them():
    write_pairs(count=7)
    train("steps=60 data.size=64 optimizer.lr=0.01 loss.stride=3 ema_decay=0 run.dir=a")
    assert summary("a")["metrics"]["val_mean_iou"] > 0.7


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["", "model.kind=u2net model.backbone=resnet18.a1_in1k model.width=0.25"])
@pytest.mark.parametrize(
    "words",
    [
        "run.precision=fp16 optimizer.kind=sgd",
        "run.precision=bf16",
        "run.deterministic=true",
        "run.deterministic=true loss.stride=3",
    ],
)
def test_on_a_gpu(kind, words):
    write_pairs(count=7)
    words += f" {kind} steps=150 data.size=64 optimizer.lr=0.01 augment.warp=0.5 augment.cutout=0.2"
    assert next(train(f"{words} run.dir=a").parameters()).is_cuda
    assert summary("a")["metrics"]["val_mean_iou"] > 0.7
    assert verb(segment.evaluate, "run.dir=a predict.window=32 predict.tta=true").confusion.sum() == 3 * 24 * 32
    if "deterministic" in words:
        train(f"{words} run.dir=b run.stop_at_step=70")
        train(f"{words} run.dir=b")
        assert_identical(weights("a"), weights("b"))
