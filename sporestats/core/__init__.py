"""Data, families, folds and the interfaces that every other layer builds on."""
