"""Print every speed table: ``python -m tests.benchmarks``. Each script runs in its own process."""

import subprocess
import sys

for name in "lasso", "foba", "dosk", "frames", "calls":
    subprocess.run([sys.executable, "-m", f"tests.benchmarks.{name}"], check=True)
