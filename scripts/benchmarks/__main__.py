"""Times quantkit beside its peers, interleaved, and prints a table for each part.

The first run builds llama.cpp and converts the models, which takes a quarter of an hour. Both are kept in --work.
"""

from __future__ import annotations

import argparse
import importlib
import os
import re
import sys
import warnings
from pathlib import Path

from benchmarks.harness import Setup
from benchmarks.machine import COMPILER_FLAGS, measure_roofline, processor, restrict_isa

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "performance.md"
# Each is a module here with `tables(setup)`, which yields Tables.
PARTS = ("language", "commands", "experts", "shapes", "scaling", "encoders", "speech", "validated")
PAGE_PARTS = ("language", "commands", "experts", "encoders", "speech")  # those whose tables are in PAGE


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"any of {', '.join(PARTS)}; by default all, or with --write the page's",
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5, help="rounds, of which the median counts")
    parser.add_argument(
        "--isa", choices=COMPILER_FLAGS, help="hold the engines to this set; ONNX Runtime only loses AMX"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of the Llama family")
    parser.add_argument("--text", type=Path, help="at least 8 windows of text to evaluate on; built in by default")
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "benchmark")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="its programs, where they are already built")
    parser.add_argument(
        "--write", action="store_true", help=f"put the tables of {', '.join(PAGE_PARTS)} into {PAGE.relative_to(ROOT)}"
    )
    given = parser.parse_intermixed_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no part named {unknown.pop()}")
    if given.write and (printed := set(given.parts) - set(PAGE_PARTS)):
        parser.error(f"{PAGE.name} has no table of {min(printed)}, so run that part without --write")
    if min(given.threads, given.repeats) < 1:
        parser.error("--threads and --repeats must be at least 1")
    return given


def write(part: str, kernels: str, text: str) -> None:
    """The page keeps one result for each part and kernel set, ahead of the part's end mark."""
    start, page = f"<!-- {part} on {kernels} -->\n", PAGE.read_text(encoding="utf-8")
    found = re.search(f"{start}.*?(?=<!--)", page, re.DOTALL) or re.search(f"(?=<!-- end of {part} -->)", page)
    if found is None:
        sys.exit(f"{PAGE} has no line <!-- end of {part} -->.")
    PAGE.write_text(f"{page[: found.start()]}{start}{text}\n\n{page[found.end() :]}", encoding="utf-8")


def main() -> None:
    given = options()
    os.environ.pop("OPENBLAS_CORETYPE", None)
    if given.isa:
        restrict_isa(given.isa)
    import quantkit
    from quantkit.backends import get_backend

    warnings.simplefilter("ignore", quantkit.QuantkitWarning)
    kernels = get_backend("native", given.threads).kernels
    given.work.mkdir(parents=True, exist_ok=True)
    for part in given.parts or (PAGE_PARTS if given.write else PARTS):
        roofline = measure_roofline(given.work, given.threads, given.isa)
        setup = Setup(
            given.work.resolve(),
            given.threads,
            given.repeats,
            roofline,
            given.isa,
            given.model,
            given.text,
            given.llama_cpp,
        )
        print(f"Timing {part}.", file=sys.stderr)
        tables = [table.markdown() for table in importlib.import_module(f"benchmarks.{part}").tables(setup)]
        if not tables:
            continue
        caption = (
            f"**{kernels}** on {processor()}, median of {given.repeats}. Roofline with {given.threads} threads: "
            f"{roofline.int8_operations / 1e9:,.0f} GOP/s in int8, {roofline.float_operations / 1e9:,.0f} GFLOP/s, "
            f"{roofline.bytes_read / 1e9:.0f} GB/s."
        )
        text = "\n\n".join([caption, *tables])
        print(f"{text}\n", flush=True)
        if given.write:
            write(part, kernels, text)


if __name__ == "__main__":
    main()
