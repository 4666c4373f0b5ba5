"""``python -m sporestats``: a demo that learns a program's run time from 120 measured runs."""

import argparse

import sporestats as ss


def main() -> None:
    usage = "%(prog)s (a demo that takes no arguments; to fit a file, call the package from Python)"
    argparse.ArgumentParser("python -m sporestats", usage, __doc__).parse_args()
    runs = ss.load_runtimes()
    train = runs.sample(frac=0.1, random_state=0)
    test = runs.drop(train.index)
    fit = ss.spore_foba("seconds ~ .", train, loss="relative").fit(max_terms=5)
    print(fit.summary())
    error = (fit.predict(test) / test["seconds"] - 1).abs().mean()
    print(f"\nMean relative error on the other {len(test)} runs: {error:.1%}")


if __name__ == "__main__":
    main()
