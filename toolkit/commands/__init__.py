"""The `toolkit` command."""

import argparse
import sys
from pathlib import Path

from toolkit.commands.checking import check_recipe
from toolkit.training.errors import InputError

__all__ = ["main"]


def main() -> None:
    parser = argparse.ArgumentParser("toolkit", description="Tools around Plainloop's recipes.")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "Run a few steps of a recipe in several ways, and say whether they agree."
    check = commands.add_parser("check", help=about, description=about)
    check.add_argument("recipe", type=Path, metavar="RECIPE.py")
    check.add_argument(
        "words", nargs="*", metavar="FILE.yaml | key=value", help="settings, as for training", default=[]
    )
    arguments = parser.parse_args()
    try:
        sys.exit(0 if check_recipe(arguments.recipe, arguments.words) else 1)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
