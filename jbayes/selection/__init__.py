"""The best k of N features.

Fast kernels only bound scores from above. Each subset whose bound could place it is then scored by one float64
routine, `Problem.merits`, so every method ranks the same numbers.
"""
