"""Saved fits: the schema of the file, its mapping to the internal classes, and migrations."""
