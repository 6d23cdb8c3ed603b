"""``affinet demo``."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from affinet.cli.printing import say


def command(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Draw demo.png here.")
    ] = Path("affinet-demo"),
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="Seed of the random warps.")] = 0,
) -> None:
    """Straighten a photographed page, and classify warped digits with and without straightening."""
    from affinet.tasks.demo import run_demo

    result = run_demo(output, seed)
    for line in (
        f"In a simulated photo of a page at a slant of {result.page_slant:.0f}°, "
        f"the corners were found to within {result.page_error:.1f} pixels.",
        f"Accuracy of an ordinary classifier on {result.count} MNIST test digits:",
        f"  upright                           {result.upright:6.1%}",
        f"  warped, alone                     {result.alone:6.1%}",
        f"  warped, behind the canonicalizer  {result.straightened:6.1%}",
        f"Picture: {result.picture}",
    ):
        say(line, sys.stdout)
