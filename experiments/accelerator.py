"""Run the same-law checks, then the benchmark, on whatever accelerator JAX finds.

python -m experiments.accelerator [parts of experiments.speed]
"""

import subprocess
import sys
from pathlib import Path


def main() -> None:
    checks = ["pytest", "-q", "tests/gate", "tests/test_grid.py"]
    for module in (checks, ["experiments.speed", *(sys.argv[1:] or ["cells", "shell", "scaling"])]):
        if status := subprocess.call(
            [sys.executable, "-m", *module], cwd=Path(__file__).parents[1]
        ):
            sys.exit(status)


if __name__ == "__main__":
    main()
