"""One small scene, as each annotation tool exports it. Boxes are left, top, right, bottom, on pixel edges."""

import json

import numpy as np

from tests.segmentation.files import TINTS, save, write

SIZE = HEIGHT, WIDTH = 24, 32
NAMES = ("background", "cat", "dog")


def scene(index):
    return [("cat", (2 + index, 3, 12 + index, 11)), ("dog", (16, 12 - index, 30, 22))]


def truth(shapes, names=NAMES, uncovered=0):
    labels = np.full(SIZE, uncovered)
    for name, (left, top, right, bottom) in shapes:
        labels[top:bottom, left:right] = names.index(name) if name in names else -1
    return labels


def corners(box):
    left, top, right, bottom = box
    return [left, top, right, top, right, bottom, left, bottom]


def save_images(folder, indices, name="{}.png"):
    for index in indices:
        save(f"{folder}/{name.format(index)}", TINTS[truth(scene(index))])


def coco(indices, ids=None, name="{}.png", shapes=scene):
    ids = ids or {"cat": 1, "dog": 2}
    listed = [(index, label, box) for index in indices for label, box in shapes(index)]
    return {
        "images": [{"id": i, "file_name": name.format(i), "height": HEIGHT, "width": WIDTH} for i in indices],
        "categories": [{"id": number, "name": label} for label, number in ids.items()],
        "annotations": [
            {"id": number, "image_id": index, "category_id": ids[label], "segmentation": [corners(box)]}
            for number, (index, label, box) in enumerate(listed)
        ],
    }


def write_json(path, content):
    write(path, json.dumps(content))


def write_yolo(folder, indices, shapes=scene):
    for index in indices:
        rows = [[NAMES.index(name) - 1, *np.divide(corners(box), [WIDTH, HEIGHT] * 4)] for name, box in shapes(index)]
        write(f"{folder}/{index}.txt", "".join(" ".join(f"{value:.6g}" for value in row) + "\n" for row in rows))


def labelme(index, shapes=scene, **entries):
    """LabelMe's outlines run through the outermost pixels."""
    outlines = [(name, np.reshape(corners(np.subtract(box, (0, 0, 1, 1))), (4, 2))) for name, box in shapes(index)]
    listed = [{"label": name, "points": points.tolist(), "shape_type": "polygon"} for name, points in outlines]
    return {"shapes": listed, "imagePath": f"{index}.png", "imageHeight": HEIGHT, "imageWidth": WIDTH} | entries


def cvat_polygon(name, box, more=""):
    points = ";".join(f"{x},{y}" for x, y in np.reshape(corners(box), (4, 2)))
    return f'<polygon label="{name}" points="{points}" {more}/>'


def cvat_image(index, body=None, more=""):
    body = "".join(cvat_polygon(*shape) for shape in scene(index)) if body is None else body
    return f'<image id="{index}" name="{index}.png" width="{WIDTH}" height="{HEIGHT}" {more}>{body}</image>'


def cvat(*parts):
    colors = {"cat": "#ff0000", "dog": "#0000ff"}
    labels = "".join(f"<label><name>{name}</name><color>{color}</color></label>" for name, color in colors.items())
    meta = f"<meta><task><labels>{labels}</labels></task></meta>"
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>{meta}{"".join(parts)}</annotations>'


def masks(data, split="train"):
    return {pair.name: data.classes.read_mask(pair.mask) for pair in data.splits[split].pairs}
