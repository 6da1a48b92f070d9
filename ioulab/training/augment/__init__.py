"""Augmentation: a plan for each sample, and two renderers that paint it."""
