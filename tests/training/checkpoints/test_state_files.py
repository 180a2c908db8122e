from pathlib import Path

import pytest
import torch

from toolkit.common.files import written_atomically
from toolkit.training.checkpoints.state_files import load_state, save_state


def test_nested_state_and_views_of_one_storage_come_back():
    storage = torch.arange(6.0)
    plain = {3: (1, [2.5, None]), "tensor": "text", "best": float("inf")}
    save_state(Path(), {"plain": plain, "views": [storage[:4], storage[2:]]})
    state = load_state(Path())
    assert state["plain"] == plain
    assert [view.tolist() for view in state["views"]] == [[0, 1, 2, 3], [2, 3, 4, 5]]


def test_objects_are_refused_rather_than_pickled():
    with pytest.raises(TypeError, match="state/budget/path is a"):
        save_state(Path(), {"budget": {"path": Path()}})


def test_a_failed_write_keeps_the_old_file():
    Path("a.txt").write_text("old")
    with pytest.raises(RuntimeError), written_atomically(Path("a.txt")) as partial:
        partial.write_text("half")
        raise RuntimeError
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("a.txt", "old")]
