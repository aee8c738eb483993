"""Traces a loop over the experts of a mixture as one pass over all rows, sorted by their expert."""
