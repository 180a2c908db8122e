"""The `toolkit` command."""

import argparse
import sys
from pathlib import Path

from toolkit.commands.checking import check_recipe
from toolkit.commands.reporting import report_runs
from toolkit.commands.shipped import copy_recipe, list_recipes, shipped_recipes
from toolkit.common.terminal import as_a_command

__all__ = ["main"]


@as_a_command()
def main() -> None:
    arguments = _parser().parse_args()
    if arguments.command == "list":
        list_recipes()
    elif arguments.command == "copy":
        copy_recipe(arguments.name, arguments.target)
    elif arguments.command == "report":
        report_runs(arguments.runs, arguments.out)
    else:
        recipe = arguments.recipe
        shipped = None if recipe.suffix else shipped_recipes().get(str(recipe))
        sys.exit(0 if check_recipe(shipped or recipe, arguments.words, arguments.only) else 1)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("toolkit", description="Tools around Plainloop's recipes.")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about)

    add("list", "Show the shipped recipes and their presets.")
    copy = add("copy", "Copy a shipped recipe with its presets. Nothing is overwritten.")
    copy.add_argument("name", metavar="NAME")
    copy.add_argument("target", type=Path, nargs="?", metavar="FILE.py", help="by default NAME.py")
    check = add("check", "Run a few steps of a recipe in several ways, and say whether they agree.")
    check.add_argument("recipe", type=Path, metavar="RECIPE.py", help="or the name of a shipped one")
    check.add_argument("words", nargs="*", metavar="FILE.yaml | key=value", help="as for training", default=[])
    check.add_argument("--only", default="", metavar="TEXT", help="run only the rows whose title has this text")
    report = add("report", "Show a run or compare several, with means over those that differ only in their seed.")
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    report.add_argument(
        "--out", type=Path, metavar="FILE", help=".html or .csv; by default RUN/report.html or comparison.html"
    )
    return parser
