"""Data files, model files and configs."""
