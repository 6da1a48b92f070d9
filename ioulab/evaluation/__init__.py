"""Scoring a model on a split: matching, metrics, their tables and charts, and the validation job."""
