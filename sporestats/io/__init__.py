"""Readers of files that other tools write."""
