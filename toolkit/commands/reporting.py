"""`toolkit report`: a page for one run, or a page and a table that compare several."""

from collections.abc import Sequence
from pathlib import Path

from toolkit.common.errors import InputError
from toolkit.common.results import writing_result
from toolkit.training.report import write_report
from toolkit.training.report.comparison import ArmTables, write_csv
from toolkit.training.report.records import read_runs, without_strays


def report_runs(folders: Sequence[Path], out: Path | None) -> None:
    runs = read_runs(without_strays(folders))
    out = out or (runs[0].folder / "report.html" if len(runs) == 1 else Path("comparison.html"))
    if out.suffix.lower() not in (".html", ".htm", ".csv"):
        raise InputError(f"--out {out} must end in .html for the page, or in .csv for the table.")
    tables = ArmTables(runs)
    try:
        if out.suffix.lower() == ".csv":
            with writing_result(out, "table of runs") as partial:
                write_csv(partial, tables.rows())
        elif len(runs) == 1 and out.resolve() == runs[0].folder.resolve() / "report.html":
            write_report(out, runs)
        else:
            with writing_result(out, "report") as partial:
                write_report(partial, runs)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Name another place with --out.") from None
    print(f"{tables.text()}\nThe report is {out}")
