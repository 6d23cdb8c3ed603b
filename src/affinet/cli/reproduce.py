"""The ``affinet reproduce`` command."""

import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from affinet.cli.options import Device, read_device, reading_options
from affinet.cli.printing import say

_MOST_SEEDS = 1000


class Budget(StrEnum):
    smoke = "smoke"
    cpu = "cpu"
    long = "long"
    paper = "paper"


@reading_options()
def read_seeds(text: str | None) -> list[int] | None:
    """Parse a list of seeds, such as ``0,1,2`` or ``0-2``."""
    if text is None:
        return None
    seeds: dict[int, None] = {}
    for piece in text.split(","):
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", piece.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise ValueError(f"--seeds must be like 0,1,2 or 0-4, got {text!r}")
        if len(seeds) + len(span) > _MOST_SEEDS:
            raise ValueError(f"--seeds {text} is past the limit of {_MOST_SEEDS:,} seeds")
        seeds |= dict.fromkeys(span)
    return list(seeds)


def _list_names() -> None:
    from affinet.reproduce.tables import TABLES

    for name, table in TABLES.items():
        say(f"{name:<11}{table.title}", sys.stdout)
        say(f"{'':<13}{' '.join(table.runs)}", sys.stdout)
    say(f"{'all':<11}Every table", sys.stdout)


def _print_tables(names: list[str], output: Path, budget: str, part: str) -> None:
    from affinet.reproduce.layout import as_lines, tables_named
    from affinet.reproduce.results import read_results, results_folder

    records = read_results(output, budget, part)
    for table in tables_named(names, records):
        for line in (*as_lines(table, {budget: records}), ""):
            say(line, sys.stdout)
    scored = "packaged digits that were also trained on" if budget == "smoke" else f"{part} images"
    folder = results_folder(output, budget, part)
    say(f"Errors are in %, on {scored}. The results are in {folder}.", sys.stdout)


def command(
    context: typer.Context,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME...", help="Tables such as iclr-1, single runs, or all."),
    ] = None,
    budget: Annotated[
        Budget, typer.Option(help="Seconds, minutes or hours on a CPU, or the published settings.")
    ] = Budget.cpu,
    seeds: Annotated[
        str | None,
        typer.Option(metavar="0,1,2", help="[default: 0; at the paper budget, as many as it used]"),
    ] = None,
    mnist: Annotated[
        Path | None, typer.Option(metavar="DIR", help="MNIST's IDX files.  [default: download]")
    ] = None,
    fashion: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Fashion-MNIST's.  [default: download]")
    ] = None,
    affnist: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The real affNIST.  [default: a look-alike]")
    ] = None,
    resnet50: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="ImageNet weights for a ResNet-50.  [default: download]"),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Results, as JSON files.")
    ] = Path("results"),
    work: Annotated[
        Path, typer.Option(metavar="DIR", help="Trained models, and states to resume from.")
    ] = Path("runs/reproduce"),
    device: Device = "cpu",
    validation: Annotated[
        bool, typer.Option("--validation", help="Score validation images, not the test set.")
    ] = False,
    keep: Annotated[
        bool, typer.Option("--keep", help="Keep the trained weights beside each new result.")
    ] = False,
    score: Annotated[
        bool, typer.Option("--score", help="Score kept weights, at any budget, without training.")
    ] = False,
    list_names: Annotated[bool, typer.Option("--list", help="Show the tables and runs.")] = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write every table to a Markdown page.")
    ] = None,
) -> None:
    """Rerun the papers' tables, and show our figures beside theirs."""
    from affinet.reproduce.report import check_replaceable, write_report

    if list_names:
        return _list_names()
    if not names and report is None:
        raise typer.BadParameter("give a table or a run (--list shows them), or --report FILE")
    if score and keep:
        raise typer.BadParameter("--score trains nothing, so it cannot go with --keep")
    chosen, part = read_seeds(seeds), "validation" if validation else "test"
    for option, folder in (("mnist", mnist), ("fashion", fashion), ("affnist", affnist)):
        if folder is not None and not folder.is_dir():
            raise FileNotFoundError(f"--{option} {folder}: no such folder")
    if resnet50 is not None and not resnet50.is_file():
        raise FileNotFoundError(f"--resnet50 {resnet50}: no such file")
    if report is not None:
        check_replaceable(report)

    if names:
        from affinet.reproduce.recipes import RECIPES
        from affinet.reproduce.runner import reproduce
        from affinet.reproduce.scoring import score_kept
        from affinet.reproduce.trial import Trial

        folders = mnist, fashion, affnist
        base = Trial(budget.value, 0, work, read_device(device), *folders, part, resnet50=resnet50)
        if score:
            source = context.get_parameter_source("budget")
            given = source is not None and source.name == "COMMANDLINE"
            budgets = [one.value for one in ([budget] if given else Budget)]
            for line in score_kept(names, RECIPES, base, output, budgets, chosen):
                say(line, sys.stdout)
        else:
            try:
                reproduce(names, RECIPES, base, output, chosen, keep)
            except KeyboardInterrupt:
                say("Stopped. The same command continues from where it was.")
                raise typer.Exit(130) from None
            _print_tables(names, output, budget.value, part)
    if report is not None:
        write_report(output, report)
        say(f"Wrote {report}.", sys.stdout)
