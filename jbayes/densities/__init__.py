"""Class-conditional densities, one family to a file."""
