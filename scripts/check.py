"""Checks memory, scaling, kills, a full disk, Ctrl-C and the limits, on seeded models. Linux only.

    python scripts/check.py [NAME...]

All of them take about ten minutes and 8 GB of temporary files. Exits 1 if any does not hold.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

from checks import batches, faults, refusals, scale

CHECKS = {
    check.__name__.replace("_", "-"): check
    for check in (
        scale.large_checkpoint,
        scale.max_memory,
        scale.more_data,
        faults.kills,
        batches.batch_kills,
        faults.full_disk,
        faults.interrupts,
        refusals.past_the_limits,
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CHECKS)}")
    names = parser.parse_args().names or list(CHECKS)
    if unknown := set(names) - set(CHECKS):
        parser.error(f"there is no check named {unknown.pop()}")
    held = True
    print("| check | measured | holds |\n|---|---|---|")
    for name in names:
        with tempfile.TemporaryDirectory(prefix="quantkit-check-") as work:
            os.environ["QUANTKIT_CACHE"] = str(Path(work, "cache"))
            for finding in CHECKS[name](Path(work)):
                print(f"| {finding.what} | {finding.measured} | {'yes' if finding.held else 'NO'} |", flush=True)
                held &= finding.held
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
