"""Write a run's report again, or lay several runs over each other. The file needs no network."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxrl import cli
from jaxrl.errors import FolderError
from jaxrl.reporting.console import print_message


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run(make_parser(), _command, argv)


def make_parser() -> argparse.ArgumentParser:
    parser = cli.make_parser("report", __doc__, "runs/quickstart", "runs/grpo runs/dapo --output comparison.html")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder; the run may be going on")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="default: RUN/report.html, or for several runs comparison.html"
    )
    return parser


def _command(arguments: argparse.Namespace) -> None:
    from jaxrl.reporting.page import write_report
    from jaxrl.reporting.record import RunRecord

    for run in arguments.runs:
        if "://" in run:
            raise FolderError(
                f"{run} is in a bucket. Copy its config.yaml and .jsonl files to a folder, and give that."
            )
    paths = [Path(os.path.normpath(Path(run).expanduser().absolute())) for run in arguments.runs]
    folders = list(dict.fromkeys(paths))
    default_file = Path(arguments.runs[0], "report.html") if len(folders) == 1 else Path("comparison.html")
    file = (arguments.output or default_file).expanduser()
    if file.suffix.lower() not in (".html", ".htm"):
        raise FolderError(f"--output is {file}, but it should name an HTML file, such as comparison.html.")
    runs = list(map(RunRecord.read, folders))
    if len({run.name for run in runs}) < len(runs):
        common_parent = Path(os.path.commonpath([folder.parent for folder in folders]))
        for run, folder in zip(runs, folders, strict=True):
            run.name = str(folder.relative_to(common_parent))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_report(runs, file)
    except OSError as error:
        raise FolderError(f"Cannot write {file}: {error.strerror}. Choose another --output.") from None
    print_message(f"The report is in {file}")


if __name__ == "__main__":
    sys.exit(main())
