"""From labelled rows to a classifier."""
