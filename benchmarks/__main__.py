"""Measures the tables of docs/performance.md, and writes them there.

  python -m benchmarks NAME...          measures, and saves each table as JSON
  python -m benchmarks compile NAME...  only fills the cubin cache, for an H100; needs no GPU
  python -m benchmarks docs             rewrites the tables and draws the chart; needs no GPU

A NAME is a part or a table, or either with one of its subjects, as in `speed:qwen3-8b`.
The exit status is 1 if anything failed, missed its target, or ran on a card that read too slowly.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.ahead import fill_cache
from benchmarks.docs import write_docs
from benchmarks.parts import PARTS, choose
from benchmarks.results import Results
from benchmarks.run import measure_all
from mpkspec.errors import MpkspecError
from mpkspec.ir.gpu import H100

ROOT = Path(__file__).parent.parent


def _parser():
    parts = (f"  {part:<15}{' '.join(t.name for t in tables)}" for part, tables in PARTS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["parts, and their tables:", *parts]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="+", metavar="NAME")
    parser.add_argument("--skip", action="append", default=[], metavar="NAME", help="leave it out")
    parser.add_argument("--results", type=Path, default=ROOT / "results", metavar="DIR")
    return parser


def main(arguments=None):
    options = (parser := _parser()).parse_intermixed_args(arguments)
    (first, *others), results = options.names, Results(options.results)
    if (first == "docs" and others) or (first == "compile" and not others):
        parser.error("`docs` takes no names, and `compile` at least one")
    try:
        if first == "docs":
            problems = write_docs(results, ROOT / "docs")
        elif first == "compile":
            problems = fill_cache(choose(others, options.skip), H100, with_searches=True)
        else:
            problems = measure_all(choose(options.names, options.skip), results)
    except MpkspecError as error:
        print(error.report(), file=sys.stderr)
        return error.exit_status
    for problem in problems:
        print(problem, file=sys.stderr)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
