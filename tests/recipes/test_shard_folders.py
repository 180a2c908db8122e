"""The pre-training recipes and the classifier on shards, against the same pictures in a folder."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from recipes import byol, classify, mae, puzzle
from tests.helpers import assert_identical, summary, weights
from tests.pretraining.folders import train, verb, write_images
from tests.pretraining.shards import pack, pictures, samples, table, write_tar
from toolkit import InputError


@pytest.fixture(autouse=True)
def images(isolated):
    write_images()


@pytest.mark.parametrize(
    ("recipe", "kind"), [(mae, "tar"), (puzzle, "arrow"), (byol, "tar.gz"), (classify, "parquet"), (classify, "tar")]
)
def test_shards_train_to_the_folders_weights_through_a_resume_with_workers(recipe, kind):
    words = f"steps=4 run.dir=packed data.path={pack(kind)}"
    train(recipe, "steps=4 run.dir=loose")
    train(recipe, f"{words} run.stop_at_step=2")
    train(recipe, f"{words} run.workers=1")
    assert_identical(weights("packed"), weights("loose"))
    score = "val_loss" if recipe is classify else "knn"
    assert summary("packed")["metrics"][score] == summary("loose")["metrics"][score]


def test_other_pictures_under_the_same_names_are_refused_on_resume():
    words = f"steps=4 run.dir=a data.path={pack('tar')}"
    train(classify, f"{words} run.stop_at_step=2")
    rows = pictures("train")
    write_tar("tar/train-00000-of-00002.tar", samples([rows[1], rows[0], *rows[2:7]]))
    with pytest.raises(InputError, match="training files"):
        train(classify, words)


def test_the_verbs_read_shards_with_the_runs_columns():
    for split in ("train", "val"):
        rows = table(pictures(split))
        rows = rows.add_column("mask", [b"x"] * len(rows)).cast_column("mask", rows.features["image"])
        rows.to_parquet(f"hub/{split}.parquet")
    train(classify, "steps=2 run.dir=a data.path=hub data.image_column=image")
    scores = [verb(classify, "evaluate", f"run.dir=a {words}") for words in ("", "images=hub/val.parquet")]
    assert scores[0].loss == scores[1].loss == verb(classify, "evaluate", "run.dir=a images=data/val").loss
    assert json.loads(Path("a/scores-val.json").read_text())["classes"]["red"]["images"] == 3
    for name, images in (("loose", "data/val"), ("packed", "hub/val.parquet")):
        verb(classify, "embed", f"run.dir=a images={images} out={name}.npz")
    np.testing.assert_array_equal(np.load("packed.npz")["features"], np.load("loose.npz")["features"])
    verb(classify, "predict", "run.dir=a images=hub")
    names = [row["image"] for row in csv.DictReader(Path("a/predictions.csv").read_text().splitlines())]
    assert (len(names), names[-1]) == (21, "val.parquet/8:8.png")
