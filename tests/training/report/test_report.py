import json
import math
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

import toolkit
from recipes import template
from tests import tiny
from tests.browser import browser, needs_chromium
from tests.helpers import assert_identical, metric_rows, summary
from toolkit import InputError
from toolkit.commands.reporting import report_runs
from toolkit.training.report import charts, live
from toolkit.training.report.mesh_view import simplify

ODD_NAME = "é \"a\" <img src=x onerror=document.title='ran'> &amp;"


def train(folder, *words):
    words = ["width=8", "steps=40", "eval_every=10", "run.log_every=5", "run.trackers=[]", f"run.dir={folder}", *words]
    return template.train(toolkit.load_config(template.Config, words))


def test_a_run_reports_however_it_ends(monkeypatch):
    train("a", "run.stop_at_step=20")
    assert 'class="stopped"' in Path("a/report.html").read_text()
    with monkeypatch.context() as patch:
        patch.setattr(template, "evaluate", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train("a")
    assert re.search('class="failed".*division by zero', Path("a/report.html").read_text(), re.DOTALL)
    train("a")
    page = Path("a/report.html").read_text()
    assert 'class="finished"' in page and "division" not in page
    assert f"<th>val_accuracy</th><td>{summary('a')['metrics']['val_accuracy']:.4g}" in page.partition("<details>")[0]


def test_the_report_follows_a_run_and_a_browser_reloads_it_only_until_the_end(monkeypatch):
    pages, evaluate = [], template.evaluate
    monkeypatch.setattr(live, "_SECONDS", 0)
    monkeypatch.setattr(live, "_SHARE", math.inf)
    monkeypatch.setattr(
        template, "evaluate", lambda *x: pages.append(Path("a/report.html").read_text()) or evaluate(*x)
    )
    train("a")
    assert [re.search(r"<td>(\d+) of 40", page)[1] for page in pages] == ["5", "15", "25", "35"]
    assert all('class="running"' in page and '"refresh"' in page and "and about 0:00" in page for page in pages)
    assert "val_accuracy" in pages[1] and "val_accuracy" not in pages[0]
    assert '"refresh"' not in Path("a/report.html").read_text()


def test_a_notebook_shows_one_report_and_updates_it(monkeypatch):
    monkeypatch.setattr(live, "in_a_notebook", lambda: True)
    with mock.patch("IPython.display.display") as display:
        train("a")
    first, last = display.call_args.args[0]["text/html"], display.return_value.update.call_args.args[0]["text/html"]
    assert display.call_count == 1 and "0 of 40" in first and 'class="finished"' in last


def test_a_report_that_cannot_be_written_does_not_fail_the_run(monkeypatch):
    monkeypatch.setattr(live, "write_report", lambda *_: 1 / 0)
    train("a")
    assert summary("a")["status"] == "finished" and "report.html was not written" in Path("a/train.log").read_text()


def test_a_killed_runs_leftovers_still_give_a_report():
    train("a", "run.stop_at_step=20")
    with Path("a/metrics.jsonl").open("a") as file:
        file.write('{"step": 21, "loss": null}\n{"step": 25, "lo')
    Path("a/previews").mkdir()
    Path("a/mesh.ply").write_text("ply\nforma")
    for step in (10, 30):
        Image.new("RGB", (4, 4)).save(f"a/previews/step-{step:08d}.png")
    report_runs([Path("a")], None)
    page = Path("a/report.html").read_text()
    assert "mesh.ply cannot be read" in page and "step-00000010.png" in page and "step-00000030.png" not in page


def test_bad_input_is_refused():
    train("runs/a")
    for folders, out, message in (
        (["absent"], None, "does not exist"),
        (["runs"], None, "Did you mean .*runs/a"),
        (["runs/a"], Path("runs/a/model.safetensors"), "must end in .html"),
        (["runs/a"], Path("runs/a/train.log/b.html"), "Cannot write"),
    ):
        with pytest.raises(InputError, match=message):
            report_runs(list(map(Path, folders)), out)


@pytest.mark.parametrize("seed", range(8))
def test_points_lie_where_the_axis_labels_say(seed):
    chance = np.random.default_rng(seed)
    values = 10.0 ** chance.integers(-9, 9) * (10 ** chance.uniform(0, 6, 20) if seed % 2 else chance.normal(size=20))
    drawing = charts.chart("loss", [list(zip(range(50, 1001, 50), values.tolist(), [0] * 20, strict=True))])
    scale = np.log10 if seed % 2 else np.asarray
    assert ("log scale" in drawing) == seed % 2
    heights, labels = np.array(re.findall(r'y="([\d.]+)" class="y">([^<]+)', drawing), float).T
    places, steps = np.array(re.findall(r'x="([\d.]+)" y="\d+" class="x">([^<]+)', drawing.replace(",", "")), float).T
    x, y = np.array(re.findall(r"([\d.]+),([\d.]+)", re.search('points="(.*?)"', drawing)[1]), float).T
    baseline = 4  # a label stands this far below its line
    np.testing.assert_allclose(np.polyval(np.polyfit(scale(labels), heights - baseline, 1), scale(values)), y, atol=0.3)
    np.testing.assert_allclose(np.polyval(np.polyfit(steps, places, 1), range(50, 1001, 50)), x, atol=0.3)


@pytest.mark.parametrize("values", [[0, 0], [3, 3], [-1e-30], [1, 1 + 1e-15], [0, 1e300]])
def test_flat_and_extreme_curves_are_drawn(values):
    assert not re.search("nan|inf", charts.chart("x", [[], [(step, x, 0) for step, x in enumerate(values)]]))


def test_a_long_curve_is_thinned_to_its_means():
    thinned = charts.thinned([(step, step % 2, 0) for step in range(1, 54_001)])
    assert len(thinned) == 270 and thinned[-1][0] == 54_000 and {value for _, value, _ in thinned} == {0.5}


def test_a_simplified_sphere_keeps_its_shape_sides_and_colours():
    sphere = trimesh.creation.icosphere(5)
    vertices, faces, colors = simplify(sphere.vertices + 100, sphere.faces, 127 * (1 + sphere.vertices), 3000)
    assert 1500 < len(faces) <= 3000
    assert trimesh.Trimesh(vertices - 100, faces, process=False).volume == pytest.approx(4 / 3 * np.pi, rel=0.02)
    np.testing.assert_allclose(colors, 127 * (vertices - 99), atol=0.51)


def write_box_room(folder):
    """Faces inwards, with z up: the floor is red, the wall at -x is green, and the others are blue."""
    room = trimesh.creation.box()
    room.invert()
    room.unmerge_vertices()
    colors = np.tile([0, 0, 255], (36, 1))
    colors[room.vertex_normals[:, 2] > 0.5], colors[room.vertex_normals[:, 0] > 0.5] = (255, 0, 0), (0, 255, 0)
    room.visual.vertex_colors = colors.astype(np.uint8)
    room.apply_translation([500, 0, 0]).export(folder / "mesh.ply")
    (folder / "previews").mkdir()
    (folder / "previews/viewpoint.json").write_text(
        json.dumps({"right": [1, 0, 0], "up": [0, 0, 1], "back": [0, -1, 0]})
    )


@needs_chromium
def test_a_comparison_in_a_browser_without_a_network():
    train("runs/a")
    train(f"runs/{ODD_NAME}", "lr=0.003", "run.stop_at_step=20")
    write_box_room(Path("runs/a"))
    Image.new("RGB", (37, 9)).save("runs/a/previews/step-00000040.png")
    report_runs(sorted(Path("runs").iterdir()), None)
    with browser() as page:
        page.open("comparison.html")
        assert page.value("document.title") == "2 runs compared" and ODD_NAME in page.value("document.body.innerText")
        assert page.value("[...document.images].map(image => image.naturalWidth)") == [37]
        differing = page.value(
            "[...document.querySelectorAll('section:first-of-type > table tr')].map(r => r.innerText)"
        )
        assert [row.split() for row in differing[1:]] == [["lr", "0.01", "0.003"], ["run.stop_at_step", "null", "20"]]
        lengths = "[...document.querySelector('svg').querySelectorAll('polyline')].map(line => line.points.length)"
        assert page.value(lengths) == [8, 4]

        page.value("document.querySelector('iframe').scrollIntoView()")
        box = page.value("document.querySelector('iframe').getBoundingClientRect().toJSON()")
        x, y = box["x"] + box["width"] / 2, box["y"] + 240

        def colors():
            """The pixels of the mesh that are purely red, green and blue."""
            pixels = page.screenshot()[int(box["top"]) : int(box["bottom"]) - 40].astype(int)
            return [np.argwhere(2 * pixels[..., channel] - pixels.sum(-1) > 100) for channel in range(3)]

        floor, left_wall, walls = colors()
        assert len(floor) > 10_000 and floor[:, 0].mean() > walls[:, 0].mean() + 50
        assert left_wall[:, 1].mean() < x - 50
        page.drag((x, y), (x - 190, y))  # a quarter turn brings the left wall to the back
        _, back_wall, _ = colors()
        assert len(back_wall) > 2 * len(left_wall) and back_wall[:, 1].mean() == pytest.approx(x, abs=20)
        assert not page.complaints


def test_a_run_loads_with_its_curves_and_its_last_or_best_model():
    trained = train("a")
    run = toolkit.load_run("a", template.build_model, device="cpu")
    assert_identical(run.model.state_dict(), trained.state_dict())
    assert not run.model.training and run.cfg.width == 8 and run.summary["step"] == 40
    assert run.curves["loss"] == [(row["step"], row["loss"]) for row in metric_rows("a")]
    assert "val_loss by step" in run._repr_html_()
    for words, message in ((["width=9", "run.allow_changes=true"], "do not fit"), (["steps=9"], "steps: 40 -> 9")):
        with pytest.raises(InputError, match=message):
            toolkit.load_run("a", template.build_model, *words)
    with pytest.raises(InputError, match="kept no best"):
        toolkit.load_run("a", template.build_model, best=True)
    with pytest.raises(InputError, match="without its model"):
        _ = toolkit.load_run("a").model
    with pytest.raises(InputError, match="no mesh"):
        run.show_mesh()


def test_the_best_weights_load(monkeypatch):
    scores, seen = iter([3, 1, 2, 4]), []

    def evaluate(model, device):
        seen.append(model[0].weight.clone())
        return {"val_loss": next(scores)}

    monkeypatch.setattr(template, "evaluate", evaluate)
    train("a", "run.keep_best=1")
    run = toolkit.load_run("a", template.build_model, best=True, device="cpu")
    assert run.step == 20 and run.model[0].weight.equal(seen[1])


def test_an_earlier_ends_mesh_is_not_shown_and_a_users_own_is_not_overwritten():
    train("a")
    write_box_room(Path("a"))
    assert "12 faces" in repr(toolkit.load_run("a").show_mesh())
    train("a", "steps=60", "run.allow_changes=true", "run.stop_at_step=50")
    Path("scene").mkdir()
    write_box_room(Path("scene"))
    with pytest.raises(InputError, match=r"mesh\.ply would be lost"):
        train("scene")
    report_runs([Path("scene"), Path("a")], Path("b.html"))
    assert "<iframe" not in Path("b.html").read_text()


@pytest.mark.parametrize("name", tiny.RECIPES)
def test_every_recipes_run_loads_in_one_call(name):
    tiny.write_data(name)
    trained = tiny.call(name, "train", f"{tiny.WORDS[name]} steps=4 run.dir=a")
    for needless in {"data", "decoder"} & {path.name for path in Path().iterdir()}:
        Path(needless).rename(f"gone-{needless}")
    run = toolkit.load_run("a", tiny.recipe(name).build_model, device="cpu")
    assert type(run.model) is type(trained) and run.summary["reported"]
    torch.testing.assert_close(run.model.state_dict(), trained.state_dict(), rtol=0, atol=0)
    assert ("<iframe" in Path("a/report.html").read_text()) == (name == "ndsdf")
    if name == "ndsdf":
        with pytest.raises(InputError, match="not the scene"):
            toolkit.load_run("a", tiny.recipe(name).build_model, "data.path=null")
