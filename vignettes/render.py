"""Run the vignettes and write their pages: ``python vignettes/render.py [name ...]``.

A vignette is a script in cells: ``# %%`` starts code, and ``# %% [markdown]`` starts prose
written as comments. Its page shows each code cell, what it printed and the figures it left open.
"""

import contextlib
import io
import re
import sys
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt

VIGNETTE_DIRECTORY = Path(__file__).parent
SCRIPTS = sorted(path for path in VIGNETTE_DIRECTORY.glob("*.py") if path != Path(__file__))


def render(script, destination):
    matplotlib.use("agg")
    (destination / "figures").mkdir(exist_ok=True)
    _, *cells = re.split(r"^# %%(.*)\n", script.read_text("utf-8"), flags=re.MULTILINE)
    namespace, page, n_figures = {"__name__": "__main__"}, [], 0
    for marker, text in zip(cells[::2], cells[1::2], strict=True):
        if "[markdown]" in marker:
            page.append(re.sub(r"^# ?", "", text.strip(), flags=re.MULTILINE))
            continue
        page.append(f"```python\n{text.strip()}\n```")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(text, script.name, "exec"), namespace)
        if output := printed.getvalue().rstrip():
            page.append(f"```text\n{output}\n```")
        for number in plt.get_fignums():
            n_figures += 1
            name = f"figures/{script.stem}_{n_figures}.png"
            plt.figure(number).savefig(destination / name, dpi=100, bbox_inches="tight")
            page.append(f"![Figure {n_figures}]({name})")
        plt.close("all")
    page.append(f"This page is the output of [`{script.name}`]({script.name}).\n")
    path = destination / f"{script.stem}.md"
    path.write_text("\n\n".join(page), "utf-8")
    return path


if __name__ == "__main__":
    for script in [VIGNETTE_DIRECTORY / f"{name}.py" for name in sys.argv[1:]] or SCRIPTS:
        print(render(script, VIGNETTE_DIRECTORY))
