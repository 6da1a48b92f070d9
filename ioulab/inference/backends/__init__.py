"""A back end for each runtime. Each runs a network and hands over boxes and scores."""
