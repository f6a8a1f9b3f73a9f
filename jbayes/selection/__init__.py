"""The best k of N features.

Fast kernels only bound scores from above. Each subset whose bound could place it is then scored by one float64
routine, `Problem.merits`, so every method ranks the same numbers.

`search` reads in order: a `Problem` (the classes), a `Space` (the allowed subsets) and a `SubsetScorer` of both; then
`greedy` for a first answer, and `enumeration` or `pruning` for the proof.
"""
