"""The former name of `Factored.covariances`."""

from jbayes.densities.normal.factored import Factored


class Spread:
    of = staticmethod(Factored.covariances)
