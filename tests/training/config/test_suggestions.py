"""The last line of a run names a command that exists."""

import shlex
from pathlib import Path

import pytest

from tests.commands.test_check import edited_template
from tests.helpers import fork

SAY, MAIN = "        run.say(", "    main(train)"


def suggesting(arguments):
    return [SAY, f"        run.suggest({arguments})\n{SAY}"]


@pytest.mark.parametrize(
    ("replacements", "start"),
    [
        ([*suggesting("'draw'"), MAIN, "    def draw(cfg): ...\n    main(train, draw)"], "python RECIPE draw run.dir="),
        (suggesting("'draw'"), "toolkit check RECIPE width=4"),
        (suggesting("recipe='absent'"), "toolkit check RECIPE width=4"),
        (suggesting("'linear.yaml', recipe='classify'"), "accelerate launch -m toolkit.recipes.classify linear.yaml"),
        (["def train(", "def fit(", MAIN, "    main(fit)"], "toolkit report"),
    ],
)
def test_a_command_line_gets_a_command(replacements, start):
    recipe = Path(edited_template(*replacements)).absolute()
    Path("classify.py").touch()  # a copy without its presets
    output = fork(recipe, "steps=2", "width=4", "run.dir=a")
    assert output.splitlines()[-1].startswith("Next: " + start.replace("RECIPE", shlex.quote(str(recipe))))


@pytest.mark.parametrize("builder", ["build_model", "make_network"])
def test_a_script_without_a_command_line_gets_a_call(builder):
    call = "    train(Config(steps=2, run={'dir': 'a'}))"
    names = ["def build_model(", f"def {builder}(", "= build_model(", f"= {builder}("]
    output = fork(Path(edited_template(MAIN, call, *names)).absolute())
    ending = ", build_model)" if builder == "build_model" else ")"
    assert output.splitlines()[-1] == f"Next: toolkit.load_run({str(Path('a').absolute())!r}{ending}"
