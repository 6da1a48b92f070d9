"""Networks, built from yaml."""
