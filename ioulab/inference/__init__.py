"""The path from image to boxes, and the detection job."""
