"""Bundled yaml files."""
