import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from recipes import segment
from tests.segmentation.annotated import NAMES, coco, save_images, scene, truth, write_json, write_yolo
from tests.segmentation.files import load, noted, write
from toolkit import InputError
from toolkit.training.config.layers import load_config

TINY = "model.kind=upernet model.backbone=test_resnet model.pretrained=false model.width=0.05 batch_size=4"


def verb(function, words):
    return function(load_config(segment.Config, words.split(), trained=function is not segment.train))


def test_from_annotations_to_scores_and_named_masks():
    save_images("data/images", range(5))
    write_json("data/result.json", coco(range(5), {"cat": 3, "dog": 17}))
    words = f"{TINY} data.path=data data.val_names=2 run.dir=a run.threads=1 run.trackers=[] optimizer.lr=0.02 steps=40"
    verb(segment.train, f"{words} run.stop_at_step=1")
    verb(segment.train, words)
    scores = verb(segment.evaluate, "run.dir=a")
    assert scores.names == NAMES and scores.means["mean_iou"] > 0.6

    save_images("other/images", [2])
    write_yolo("other/labels", [2])
    write("other/classes.txt", "cat\ndog")
    assert verb(segment.evaluate, "run.dir=a images=other/images masks=other/labels").means == scores.means

    verb(segment.predict, "run.dir=a images=other/images")
    legend = json.loads(Path("a/predictions/predicted_classes.json").read_text())
    assert [(entry["value"], entry["name"]) for entry in legend] == list(enumerate(NAMES))
    assert (np.array(Image.open("a/predictions/masks/2.png")) == truth(scene(2))).mean() > 0.8

    with pytest.raises(InputError, match=r"holds images with annotations, such as .*result\.json"):
        verb(segment.predict, "run.dir=a images=data/images out=data")
    assert not Path("data/masks").exists()
    save_images("new/images", range(3))
    verb(segment.predict, "run.dir=a images=new/images out=new")
    assert noted(load(path="new"), "come from predict")
