"""`report`: a sweep's tables, plots and conclusion, from the trials that have finished so far."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="SWEEP_DIR", help="the folder that `sweep` wrote")


def run(args: argparse.Namespace) -> None:
    report(args.folder.expanduser())


def report(folder: Path) -> None:
    from k3lab.runs.console import say, warn
    from k3lab.sweeps.report import write_report

    written = write_report(folder)
    print(f"\n{written.table.text()}\n")
    for caveat in written.caveats:
        warn(caveat)
    say("report", f"{folder / 'report.html'}, beside report.md, plots/ and CSV files")
    say("result", written.conclusion, "bold green")
