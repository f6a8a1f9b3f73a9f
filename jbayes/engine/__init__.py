"""Runs pure functions over rows or work units on all cores. It knows no statistics."""
