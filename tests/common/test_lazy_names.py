import importlib
import sys
from pathlib import Path

import pytest

INIT = """
from typing import TYPE_CHECKING
from toolkit.common.lazy_names import lazy_names

if TYPE_CHECKING:
    from shop.broken import lamp
    from shop.tables import desk, desk as bureau
else:
    __getattr__, __dir__ = lazy_names(__name__)
"""


@pytest.fixture
def shop(monkeypatch):
    Path("shop").mkdir()
    for name, text in {"__init__": INIT, "tables": "desk = object()", "broken": "import an_absent_library"}.items():
        Path(f"shop/{name}.py").write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())
    yield importlib.import_module("shop")
    for name in ("shop", "shop.tables"):
        sys.modules.pop(name, None)


def test_a_name_is_listed_at_once_and_imported_on_first_use(shop):
    assert {"desk", "bureau", "lamp"} <= set(dir(shop)) and "shop.tables" not in sys.modules
    assert shop.bureau is shop.desk is sys.modules["shop.tables"].desk


def test_a_submodule_is_an_attribute(shop):
    assert shop.tables is sys.modules["shop.tables"]


def test_an_unknown_name_and_a_missing_library_keep_their_own_errors(shop):
    with pytest.raises(AttributeError, match="'shop' has no attribute 'chair'"):
        _ = shop.chair
    with pytest.raises(ModuleNotFoundError, match="an_absent_library"):
        _ = shop.lamp
