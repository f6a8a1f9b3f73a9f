"""How well a classifier decides."""
