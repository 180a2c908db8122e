"""Each recipe at a size that takes a second, on data in the working folder."""

import importlib

from tests.helpers import ROOT
from tests.pretraining import folders as images
from tests.segmentation.files import write_pairs
from tests.surface.scenes_on_disk import write_meta_data
from tests.video import folders as clips
from toolkit.training.config.layers import load_config

RECIPES = sorted(path.stem for path in (ROOT / "recipes").glob("[!_]*.py"))
WORDS = {
    "template": "width=8 run.trackers=[]",
    "ndsdf": "data.path=data batch_size=4 rays_per_image=16 grid.log2_rows=8 sampler.cached.resolution=8 "
    "mesh.resolution=16 run.threads=1 run.trackers=[]",
    "segment": "data.path=data data.val_names=[4,5,6] batch_size=4 model.kind=upernet model.backbone=test_resnet "
    "model.pretrained=false model.width=0.05 run.threads=1 run.trackers=[]",
    **images.TINY,
    **clips.TINY,
}


def write_data(name, decoder=""):
    if name == "ndsdf":
        write_meta_data("data")
    elif name == "segment":
        write_pairs(count=7)
    elif name in images.TINY:
        images.write_images()
    elif name in clips.TINY:
        clips.write_clips()
    if name == "video_generator":
        call("video_decoder", "train", f"{WORDS['video_decoder']} {decoder} steps=4 run.dir=decoder")


def recipe(name):
    return importlib.import_module(f"recipes.{name}")


def call(name, verb, words):
    return getattr(recipe(name), verb)(load_config(recipe(name).Config, words.split(), trained=verb != "train"))
