"""The diagnosis of val --report: what limits one model, and how to test the remedies."""
