"""ioulab simulate: box losses on their own, with no network and no data."""
