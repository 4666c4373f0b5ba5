"""Oversized requests are refused, in a process whose memory and CPU time are capped."""

import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are set as on Linux")

SETUP = """
import resource, signal
import numpy as np, pandas as pd, sporestats as ss
from scipy import sparse

rng = np.random.default_rng(0)
models = [ss.lasso, ss.foba, ss.spore_lasso, ss.spore_foba, ss.dosk]
def numbers(n, p):
    return pd.DataFrame(rng.normal(size=(n, p))).add_prefix("x").assign(y=rng.normal(size=n))
"""

REFUSALS = """
tall, wide, middling = numbers(1_000_000, 2), numbers(20, 5000), numbers(20_000, 250)
levels = numbers(30_000, 1).assign(g=[f"g{j % 3000}" for j in range(30_000)])
factors = pd.DataFrame(rng.integers(0, 300, (5000, 3)), columns=[*"abc"]).astype("category")
flags = pd.DataFrame(rng.random((50, 30)) < 0.5).add_prefix("f").assign(y=1.0)
requests = [
    (model, (formula, data), {})
    for model in models
    for formula, data in [
        ("y ~ .", levels),
        ("y ~ (.)**2", wide),
        ("y ~ (.)**5000", wide),
        ("y ~ .:.:.", wide),
        ("y ~ (.)**2", middling),
        ("y ~ a*b*c", factors.assign(y=1.0)),
        ("y ~ " + ":".join(flags.columns[:-1]), flags),
        ("y ~ bs(x0, df=900)", tall),
    ]
]
requests += [
    (ss.dosk, ("y ~ .", tall), {"sketch": None}),
    (ss.dosk, ("y ~ .", tall), {"sketch": "gaussian"}),
    (ss.spore_foba, ("y ~ .", wide), {"degree": 1000}),
    (ss.spore_lasso, ("y ~ .", wide), {"degree": 20, "keep": list(wide.columns[:10])}),
    (ss.Lasso, (tall.y, sparse.coo_array((1_000_000, 10_000))), {}),
]
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**30,) * 2)
for model, arguments, options in requests:
    signal.setitimer(signal.ITIMER_VIRTUAL, 3)
    try:
        model(*arguments, **options).fit()
    except ss.LimitError as error:
        print(error)
    else:
        print("fitted", arguments[0], options)
"""

INTERRUPTIONS = """
data = numbers(3000, 400)
data["y"] += np.sin(data).sum(axis=1)
signal.signal(signal.SIGVTALRM, signal.default_int_handler)
for model in models:
    model("y ~ .", numbers(40, 3)).fit()
    signal.setitimer(signal.ITIMER_PROF, 3)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
        model("y ~ .", data).fit().stability(10_000)
    except KeyboardInterrupt:
        print("stopped")
    signal.setitimer(signal.ITIMER_PROF, 0)
"""


def run(script, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    done = subprocess.run([sys.executable, "-c", SETUP + script], capture_output=True, text=True)
    assert done.returncode not in (-signal.SIGVTALRM, -signal.SIGPROF), "It ran out of CPU time."
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_refusals_state_the_limit(monkeypatch):
    messages = run(REFUSALS, monkeypatch)
    assert len(messages) == 45
    assert [message for message in messages if "limit" not in message] == []


def test_an_interrupt_stops_long_work(monkeypatch):
    assert run(INTERRUPTIONS, monkeypatch) == ["stopped"] * 5
