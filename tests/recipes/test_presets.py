import importlib

import pytest

from tests.helpers import ROOT
from tests.tiny import RECIPES
from toolkit.training.config.layers import load_config, read_settings_file
from toolkit.training.settings import flatten


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "template"])
def test_presets_hold_only_what_differs_from_the_defaults(name):
    config, presets = importlib.import_module(f"recipes.{name}").Config, list((ROOT / "configs" / name).iterdir())
    for preset in presets:
        cfg, defaults = (flatten(each.model_dump()) for each in (load_config(config, [str(preset)]), config()))
        keys = read_settings_file(preset).keys() - {"mesh.cell_size"}  # beside mesh.resolution, which would clear it
        assert [key for key in keys if cfg[key] == defaults[key]] == []
    assert presets
