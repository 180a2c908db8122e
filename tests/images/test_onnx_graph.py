import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from PIL import Image

from toolkit.images.intensity import Intensity
from toolkit.images.onnx_graph import INPUT, Graph, raw_input, resize_like_pillow
from toolkit.images.resizing import resize_rows_first

SIZES = [(1, 1), (3, 200), (24, 40), (48, 80), (37, 23), (301, 517), (86, 13), (80, 41)]


def resizer(kernel, intensity=None):
    graph = Graph()
    result = resize_like_pillow(graph, raw_input(graph, intensity)[0], (24, 40), kernel, eight_bit=not intensity)
    given = helper.make_tensor_value_info(INPUT, TensorProto.FLOAT if intensity else TensorProto.UINT8, [None] * 4)
    returned = helper.make_tensor_value_info(result, TensorProto.FLOAT, None)
    whole = helper.make_graph(graph.nodes, "resize", [given], [returned], graph.constants)
    model = helper.make_model(whole, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda image: session.run(None, {INPUT: image[None]})[0][0].transpose(1, 2, 0)


@pytest.mark.parametrize("kernel", ["bicubic", "lanczos"])
def test_eight_bit_images_are_resized_as_pillow_does(kernel):
    resize = resizer(kernel)
    for size in SIZES:
        image = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
        error = abs(resize(image) - resize_rows_first(image, (24, 40), Image.Resampling[kernel.upper()]))
        assert error.max() <= 1 and error.mean() < 0.002, size


def test_raw_values_pass_through_the_window_and_are_not_rounded():
    resize = resizer("lanczos", Intensity((100, -1), (4000, 1), (0, 0), (1, 1)))
    image = np.random.default_rng(0).uniform((0, -2), (4200, 2), (50, 31, 2)).astype(np.float32)
    unit = ((image - (100, -1)) / (3900, 2)).clip(0, 1).astype(np.float32)
    image[7, :3, 0], unit[7, :3, 0] = (np.nan, np.inf, -np.inf), (0, 1, 0)
    bands = [Image.fromarray(unit[..., band]).resize((40, 24), Image.Resampling.LANCZOS) for band in range(2)]
    np.testing.assert_allclose(resize(image), np.stack(bands, -1).clip(0, 1), atol=1e-5)
