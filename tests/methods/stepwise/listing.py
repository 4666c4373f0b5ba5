"""Slow transcriptions of the published algorithms, with a refit for every candidate."""

from itertools import combinations_with_replacement

import numpy as np


def compute_rss(x, y, terms):
    """Each term is a sorted tuple of column indices."""
    design = np.column_stack([np.ones(len(y)), *(x[:, list(t)].prod(axis=1) for t in terms)])
    return np.sum((y - design @ np.linalg.lstsq(design, y, rcond=None)[0]) ** 2)


def run_foba(x, y, candidates, epsilon, active, gains, steps):
    """Lines 9 to 33 of Algorithm 1. Over all single columns, they are plain FoBa."""
    while True:
        best = min(candidates, key=lambda t: compute_rss(x, y, [*active, t]))
        gain = compute_rss(x, y, active) - compute_rss(x, y, [*active, best])
        if gain <= epsilon:
            return
        active.append(best)
        gains[len(active)] = gain
        steps.append(("add", best, compute_rss(x, y, active)))
        while active:
            without = {t: compute_rss(x, y, [u for u in active if u != t]) for t in active}
            worst = min(without, key=without.get)
            if without[worst] - compute_rss(x, y, active) > 0.5 * gains[len(active)]:
                break
            active.remove(worst)
            steps.append(("drop", worst, without[worst]))


def run_spore_foba(x, y, degree, epsilon):
    active, selected, gains, steps = [], set(), {}, []
    while True:
        before = compute_rss(x, y, active)
        for j in range(x.shape[1]):
            features = sorted(selected | {j})
            terms = (
                t for d in range(degree) for t in combinations_with_replacement(features, d + 1)
            )
            run_foba(x, y, [t for t in terms if j in t], epsilon, active, gains, steps)
            if any(j in term for term in active):
                selected.add(j)
        if before - compute_rss(x, y, active) <= epsilon:
            return steps
