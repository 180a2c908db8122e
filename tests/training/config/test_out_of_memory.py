import re
import sys
from pathlib import Path

import pytest
import torch

import toolkit
from tests import tiny
from toolkit.training.config import out_of_memory
from toolkit.training.settings import leaf_fields


def advice(name, *words, training=True, error=None):
    error = error or torch.OutOfMemoryError()
    out_of_memory.advise_if_out_of_memory(error, toolkit.load_config(tiny.recipe(name).Config, words), training)
    return "".join(getattr(error, "__notes__", ()))


@pytest.mark.parametrize(
    ("name", "training", "keys"),
    [
        ("ndsdf", True, "microbatch_size stream rays_per_image data.downscale"),
        ("segment", True, "microbatch_size predict.window data.size"),
        ("segment", False, "predict.window"),
        ("mae", True, "microbatch_size encoder.checkpointing encoder.size"),
        ("video_decoder", True, "microbatch_size checkpointing clip.size denoised_frames"),
        ("video_decoder", False, "output.batch_size decoding.frames"),
        ("template", True, "microbatch_size"),
    ],
)
def test_each_recipe_is_told_its_own_settings(name, training, keys):
    assert re.findall(r"(\S+) \(now", advice(name, training=training)) == keys.split()


def test_every_remedy_is_a_setting_of_some_recipe():
    keys = {key for name in tiny.RECIPES for key, _, _ in leaf_fields(tiny.recipe(name).Config)}
    assert out_of_memory._IN_TRAINING.keys() | out_of_memory._IN_OTHER_VERBS.keys() <= keys


def test_a_spent_setting_is_left_out_and_those_that_need_a_new_run_stand_apart():
    assert advice("ndsdf", "scannet.yaml").splitlines()[1:3] == [
        "  For the same run: turn on stream (now null).",
        "  For a new run, as these change the method: lower rays_per_image (now 1024), raise data.downscale (now 1.0).",
    ]


def test_the_drivers_error_counts_and_others_do_not():
    assert advice("template", error=RuntimeError("CUDA error: out of memory"))
    assert not advice("template", error=RuntimeError("CUDA error: an illegal memory access was encountered"))


@pytest.mark.parametrize("failing", ["make_accelerator", "guarded_step"], ids=["before the run", "within it"])
def test_the_error_ends_with_the_advice_once(failing, monkeypatch):
    def no_room(*arguments, **options):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(template := tiny.recipe("template"), failing, no_room)
    monkeypatch.setattr(sys, "argv", ["template.py", "run.dir=a", "run.trackers=[]"])
    with pytest.raises(torch.OutOfMemoryError) as caught:
        toolkit.main(template.train)
    (note,) = caught.value.__notes__
    assert "lower microbatch_size" in note
    assert failing == "make_accelerator" or Path("a/error.txt").read_text().rstrip().endswith(note)
