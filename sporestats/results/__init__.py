"""Labelled results, summary tables, plots and saved files."""
