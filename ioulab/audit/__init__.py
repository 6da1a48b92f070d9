"""The label audit: which labels a trained model says are most likely wrong."""
