"""The validation job."""
