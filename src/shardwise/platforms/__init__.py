"""The seam to the framework that a model is written in."""
