"""mae.py, puzzle.py, byol.py and classify.py, and what one hands to the next."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

from recipes import byol, classify, mae, puzzle, segment
from tests.helpers import ROOT, assert_identical, fork, metric_rows, summary, weights
from tests.pretraining.folders import TINY, train, verb, write_images
from toolkit import InputError, Noise, pretraining
from toolkit.pretraining.restoration import restoration_panels
from toolkit.segmentation import Classes
from toolkit.training.checkpoints.tensor_index import read_part
from toolkit.training.config.layers import load_config

RECIPES = {recipe.__name__.rpartition(".")[2]: recipe for recipe in (mae, puzzle, byol, classify)}
FROM_A_RUN = "data.path=data batch_size=4 run.threads=1 run.trackers=[]"


def segmentation_facts(classes, size):
    numbers = tuple(range(classes))
    return {"classes": Classes(tuple(map(str, numbers)), numbers, numbers, (), "grey").to_json(), "size": size}


@pytest.fixture(autouse=True)
def images(isolated):
    write_images()


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        (mae, "encoder.drop_path=0.2 encoder.depth=2"),
        (puzzle, "curriculum.sizes=loss_back curriculum.ratios=loss_back"),
        (byol, "optimizer.kind=lars optimizer.lr=10"),
        (classify, "optimizer.kind=sgd"),
        (classify, "mode=linear"),
    ],
)
def test_resume_is_exact_whatever_is_monitored_or_kept_in_memory(recipe, words):
    train(recipe, f"{words} epochs=4 run.dir=straight")
    train(recipe, f"{words} epochs=4 run.dir=a run.stop_at_step=8 eval_every=3 data.memory_gb=0")
    train(recipe, f"{words} epochs=4 run.dir=a run.workers=1")
    assert_identical(weights("a"), weights("straight"))
    results = [summary(run)["metrics"] for run in ("a", "straight")]
    names = ["val_accuracy"] if recipe is classify else ["knn", "knn_pixels", "knn_untrained", "spread"]
    assert summary("a")["step"] == 12 and all(results[0][name] == results[1][name] for name in names)


@pytest.mark.parametrize("recipe", [mae, puzzle])
def test_microbatches_change_nothing(recipe):
    whole, split = (
        train(recipe, f"steps=3 optimizer.kind=sgd optimizer.lr=10 microbatch_size={size}") for size in (4, 3)
    )
    torch.testing.assert_close(split.state_dict(), whole.state_dict())


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        (
            mae,
            "mask_ratio=0.5 normalize_pixels=true view.crop_area=1 decoder.heads=1 encoder.heads=1 data.stored_size=8",
        ),
        (puzzle, "group_size=1 normalize_pixels=true curriculum.tile=8 curriculum.ratio=0 view.flip_vertical=0"),
        (
            byol,
            "target_momentum=0 momentum_schedule=constant predictor_lr_factor=1 first_view.blur=0 second_view.grey=1",
        ),
        (classify, "label_smoothing=0.3 optimizer.layer_decay=0.5 optimizer.kind=adam optimizer.beta2=0.5 view.grey=1"),
    ],
)
def test_settings_act(recipe, changes):
    def result(change):
        return torch.cat([p.flatten() for p in train(recipe, f"steps=3 {change}").encoder.parameters()])

    plain = result("")
    assert [change for change in changes.split() if result(change).equal(plain)] == []


@pytest.mark.parametrize("recipe", [mae, puzzle])
def test_evaluate_repeats_the_runs_held_out_loss(recipe):
    train(recipe, "steps=2 run.dir=a")
    assert verb(recipe, "evaluate", "run.dir=a monitor.previews=1") == {"val_loss": summary("a")["metrics"]["val_loss"]}
    assert Path("a/held-out.png").exists()
    with pytest.raises(InputError, match="must end in"):
        verb(recipe, "evaluate", "run.dir=a out=picture.yaml")
    with pytest.raises(InputError, match="may hold some"):
        verb(recipe, "evaluate", "run.dir=a data.path=data/train data.val_fraction=0.3 run.allow_changes=true")


def test_what_was_made_from_an_encoder_notices_when_that_changes_or_goes():
    train(mae, "steps=4 run.dir=base run.stop_at_step=2")
    probe = "steps=4 mode=linear encoder.name=base run.dir=probe run.stop_at_step=2"
    train(classify, probe, FROM_A_RUN)
    train(puzzle, "steps=1 encoder.name=base encoder.prompts=deep monitor.previews=0 run.dir=a", FROM_A_RUN)
    verb(puzzle, "export", "run.dir=a out=prompts")
    with pytest.raises(InputError, match="not empty"):
        verb(mae, "export", "run.dir=base out=prompts")
    train(mae, "steps=4 run.dir=base")
    with pytest.raises(InputError, match="encoder weights"):
        train(classify, probe, FROM_A_RUN)
    with pytest.raises(InputError, match="have changed since"):
        train(classify, "encoder.name=prompts", FROM_A_RUN)
    shutil.rmtree("base")
    with pytest.raises(InputError, match="which is gone"):
        train(classify, "encoder.name=prompts", FROM_A_RUN)
    assert verb(puzzle, "evaluate", "run.dir=a") == {"val_loss": summary("a")["metrics"]["val_loss"]}


@pytest.mark.filterwarnings("ignore:.*(Cannot read|cannot be read)")
def test_unlabelled_test_images_leave_a_val_split_and_broken_held_out_ones_are_counted():
    for index in range(12):
        Path(f"data/val/red/broken{index}.png").write_text("x")
    assert "12 images cannot be read" in pretraining.load_data(pretraining.DataSettings(path="data"), (8, 8)).describe()
    shutil.move("data/val/green", "data/test")
    shutil.rmtree("data/val")
    train(classify, "steps=1 data.val_fraction=0.3 run.dir=a")
    assert "val_accuracy" in summary("a")["metrics"]


def test_the_puzzles_decoder_gets_hints_and_no_gradient_goes_through_them():
    model, seen = puzzle.build_model(puzzle.Config(encoder={"width": 16, "depth": 1})), []
    model.decoder.project.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    images, loose = torch.rand(2, 3, 32, 32), torch.rand(2, 64) < 0.5
    model(images, loose)
    prefix, embedded = model.encoder.embed(images)
    assert seen[1][~loose].equal(embedded[~loose]) and seen[1][loose].equal(
        model.encoder.encode(prefix, embedded)[1][loose]
    )
    assert not torch.autograd.grad(seen[1][~loose].sum(), model.encoder.network.patch_embed.proj.weight)[0].any()


def test_mae_sees_no_hidden_pixel_of_a_wide_image_and_its_panels_undo_the_normalisation():
    model = mae.build_model(mae.Config(encoder={"width": 16, "depth": 1, "size": (32, 128)}))
    images, noise = torch.rand(2, 3, 32, 128), Noise(torch.arange(2))
    with torch.no_grad():
        result = mae.restore(model, True, images, noise)
        assert mae.restore(model, True, result.corrupted, noise).predicted.equal(result.predicted)
    assert (result.scored.sum(1) == 192).all() and (result.corrupted == 0.5).float().mean() == 0.75
    true = pretraining.patchify(model.encoder.standardize(images), 4)
    perfect = result._replace(predicted=(true - true.mean(-1, keepdim=True)) / true.std(-1, keepdim=True))
    row = restoration_panels(images, perfect, model.encoder, normalize=True)[1]
    np.testing.assert_allclose(row["restored, with true patch mean, std"], row["original"], atol=1e-4)


def test_byol_loss_momentum_and_target():
    a, b = torch.eye(4)[:2], torch.eye(4)[2:]
    pairs = ([b, a], [a, b], [-b, -3 * a], [0 * a, 0 * b])
    assert [byol.compute_loss([a, b], projections).item() for projections in pairs] == [0, 4, 8, 4]
    assert [byol.momentum_at(byol.Config(target_momentum=0.996), k, 100) for k in (0, 50, 100)] == [0.996, 0.998, 1]

    train(byol, "steps=2 run.dir=a microbatch_size=2 run.checkpoint_every=1 target_momentum=0.6 optimizer.lr=1")
    before, after = (read_part(Path(f"a/checkpoints/step-0000000{step}"), "state") for step in (1, 2))
    key = "state/target/0.network.conv1.weight"
    torch.testing.assert_close(after[key], 0.8 * before[key] + 0.2 * weights("a")["encoder.network.conv1.weight"])
    network, views = byol.build_model(byol.Config(encoder={"width": 8})), torch.rand(4, 3, 32, 32)
    target = byol.make_target(network).model
    torch.testing.assert_close(target(views), network.projector(network.encoder(views)))
    assert not target[1][1].running_mean.any()


def test_byol_on_two_processes_resumes_exactly():
    words = f"{TINY['byol']} steps=4 batch_size=8 microbatch_size=2 run.checkpoint_every=2".split()
    fork("recipes/byol.py", *words, "run.dir=straight", processes=2)
    fork("recipes/byol.py", "run.resume=straight/checkpoints/step-00000002", "run.dir=a", processes=2)
    assert_identical(weights("a"), weights("straight"))
    assert summary("a")["processes"] == 2
    verb(byol, "embed", "run.dir=a images=data/val")
    alone = pretraining.features.collapse_indicators(torch.from_numpy(np.load("a/features.npz")["features"]))
    assert summary("a")["metrics"]["effective_rank"] == pytest.approx(alone["effective_rank"], rel=1e-4)


@pytest.mark.parametrize(
    ("recipe", "words"),
    [(mae, "monitor.previews=2"), (mae, "encoder.pool=mean"), (byol, "encoder.stem_stride=2"), (byol, "")],
)
def test_an_export_loads_in_timm_in_segment_and_here(recipe, words):
    train(recipe, f"steps=2 run.dir=a {words}")
    shutil.copy("data/val/red/0.png", "data/val/red/twin.png")
    verb(recipe, "embed", "run.dir=a images=data/val/red")
    saved = np.load("a/features.npz")
    assert saved["names"].tolist() == ["0.png", "1.png", "2.png", "twin.png"]
    np.testing.assert_allclose(saved["features"][0], saved["features"][3], atol=1e-6)

    verb(recipe, "export", "run.dir=a")
    theirs = timm.create_model("local-dir:a/export", pretrained=True).eval()
    if "stem_stride" in words:
        theirs.maxpool = torch.nn.Identity()
    image = torch.from_numpy(np.array(Image.open("data/val/red/1.png"))).permute(2, 0, 1)[None] / 255
    mean, std = (torch.tensor(theirs.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
    settings = pretraining.EncoderSettings(name="a/export")
    ours = pretraining.make_encoder(settings, pretraining.open_source(settings), "nothing").eval()
    for features in (theirs((image - mean) / std), ours(image)):
        np.testing.assert_allclose(features[0].detach(), saved["features"][1], atol=1e-4)

    cfg = segment.Config(model={"kind": "upernet", "backbone": "a/export", "width": 0.05})
    model = segment.build_model(cfg, segmentation_facts(2, (32, 64)))
    assert model(torch.rand(1, 3, 32, 64))[0].shape == (1, 2, 32, 64)
    kernels = [next(p for p in network.parameters() if p.ndim == 4) for network in (model.backbone, theirs)]
    assert kernels[0].equal(kernels[1])
    if "panels" in words:
        assert Image.open("a/previews/step-00000002.png").width > 700
        with pytest.raises(InputError, match="not empty"):
            verb(recipe, "export", "run.dir=a out=a")


@pytest.mark.parametrize("recipe", [mae, puzzle])
def test_prompt_tuning_leaves_the_encoder_alone_and_exports_prompts_only(recipe):
    train(mae, "steps=1 run.dir=base")
    words = (
        "steps=3 encoder.name=base encoder.size=24 encoder.prompts=deep decoder.width=16 monitor.previews=0 run.dir=a"
    )
    train(recipe, f"{words} run.checkpoint_every=2", FROM_A_RUN)
    earlier, tuned = read_part(Path("a/checkpoints/step-00000002"), "export"), weights("a")
    moved = {name for name in tuned if not tuned[name].equal(earlier[name])}
    assert moved == {name for name in tuned if name.startswith("decoder.")} | {"encoder.prompts"}
    verb(recipe, "export", "run.dir=a out=prompts")
    assert {path.name for path in Path("prompts").glob("[!.]*")} == {"README.md", "config.json", "prompts.safetensors"}

    for mode, changing in {"linear": (), "prompts": ("encoder.prompts",), "full": ("encoder.",)}.items():
        trained = train(classify, f"steps=2 encoder.name=prompts mode={mode}", FROM_A_RUN).state_dict()
        shared = [name for name in tuned if name.startswith("encoder.")]
        assert [name for name in shared if not trained[name].equal(tuned[name])] == [
            n for n in shared if n.startswith(changing)
        ]


@pytest.mark.parametrize("recipe", [mae, puzzle])
def test_a_u2net_decoder_trains_and_starts_a_segmentation_model(recipe):
    model = train(recipe, "steps=2 decoder.kind=u2net decoder.width=8 run.dir=a")
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)
    verb(recipe, "export", "run.dir=a")
    segment.build_model(segment.Config(model={"width": 8 / 64}), segmentation_facts(3, (32, 32))).load_state_dict(
        load_file("a/export/decoder.safetensors")
    )


@pytest.mark.parametrize("mode", ["linear", "full"])
@pytest.mark.filterwarnings("ignore:Cannot read the image")
def test_a_classifier_learns_scores_and_predicts(mode, capsys):
    write_images(splits=(("test", 2),))
    train(classify, f"mode={mode} steps=40 batch_size=12 optimizer.lr=0.01 data.stored_size=2 run.dir=a eval_every=20")
    assert metric_rows("a")[-1]["val_accuracy"] == 1
    shutil.move("data/test/red/1.png", "data/test/blue/misfiled.png")
    scores = verb(classify, "evaluate", "run.dir=a weights=last")
    assert scores.classes["red"] == {"precision": 0.5, "recall": 1, "images": 1} and scores.accuracy == 5 / 6
    shutil.copytree("data/test/red", "other/red")
    assert verb(classify, "evaluate", "run.dir=a images=other weights=last").accuracy == 1
    verb(classify, "export", "run.dir=a")
    best = load_file("a/checkpoints/step-00000020/export.safetensors")
    assert load_file("a/export/model.safetensors")["conv1.weight"].equal(best["encoder.network.conv1.weight"])
    shutil.move("data/test/green/0.png", 'data/test/green/a, "b".png')
    Path("data/test/green/broken.jpg").write_text("x")
    verb(classify, "predict", "run.dir=a images=data/test/green weights=last")
    with Path("a/predictions.csv").open(newline="") as file:
        assert [(row["image"], row["class"]) for row in csv.DictReader(file)] == [
            ("1.png", "green"),
            ('a, "b".png', "green"),
        ]
    assert "1 images could not be read" in capsys.readouterr().out
    Path("data/train/red/0.png").unlink()
    with pytest.raises(InputError, match="not the run's"):
        verb(classify, "evaluate", "run.dir=a")


def test_unlabelled_images_and_a_collapse_warning():
    train(byol, "steps=1 data.path=data/train/red data.val_fraction=0 run.dir=a")
    assert "spread" in summary("a")["metrics"] and "knn" not in summary("a")["metrics"]
    for index in (1, 2, 3):
        shutil.copy("data/train/red/0.png", f"data/train/red/{index}.png")
    train(mae, "steps=1 data.path=data/train/red data.val_fraction=0 run.dir=b")
    assert "nearly the same features" in Path("b/train.log").read_text()


def test_the_later_of_steps_and_epochs_counts():
    preset = str(ROOT / "configs/byol/cifar10.yaml")
    assert load_config(byol.Config, [preset, "steps=3"]).total_steps(10_000) == 3
    assert load_config(byol.Config, ["epochs=0.5", "batch_size=8"]).total_steps(100) == 7
    with pytest.raises(InputError, match="Both steps and epochs"):
        load_config(byol.Config, ["steps=3", "epochs=1"])


@pytest.mark.parametrize(
    ("recipe", "words", "message"),
    [
        (mae, "mask_ratio=0.99", "leaves 0 of 16 patches"),
        (mae, "encoder.name=mini_resnet", "needs a plain ViT"),
        (puzzle, "group_size=3", "multiple of 3"),
        (puzzle, "curriculum.sizes=lop", "'loop'"),
        (byol, "microbatch_size=1", "two images"),
        (byol, "batch_size=5 microbatch_size=2", "two images"),
        (classify, "microbatch_size=1", "two images"),
        (classify, "mode=linear run.init_from=a", "Use encoder.name"),
        (classify, "mode=linear encoder.name=mini_vit encoder.prompts=deep", "stay random"),
        (byol, "encoder.name=densenet121 encoder.width=null encoder.depth=null", "Change encoder.size"),
        (classify, "data.path=data/train/red", "has no classes"),
    ],
)
def test_refusals(recipe, words, message):
    with pytest.raises(InputError, match=message):
        train(recipe, words)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES.values())
@pytest.mark.parametrize(
    "words", ["run.precision=fp16", "run.precision=bf16 optimizer.kind=lars", "run.deterministic=true"]
)
def test_on_a_gpu(recipe, words):
    if recipe is classify:
        words += " augment.mixup=0.8 augment.cutmix=1 augment.erasing=0.5"
    assert next(train(recipe, f"{words} steps=30 run.dir=a").parameters()).is_cuda
    assert metric_rows("a")[-1]["skipped_updates"] < 0.5
    verb(recipe, "embed", "run.dir=a images=data/val")
    assert np.isfinite(np.load("a/features.npz")["features"]).all()
    if "deterministic" in words:
        train(recipe, f"{words} steps=30 run.dir=b run.stop_at_step=11")
        train(recipe, f"{words} steps=30 run.dir=b")
        assert_identical(weights("a"), weights("b"))
