"""An exact report beside a simulated one, and whether they agree."""

from typing import Any, NamedTuple

import numpy as np

from jbayes.decision.classifier import Classifier
from jbayes.densities.discrete import NoExactFormError
from jbayes.evaluation.exact.analysis import Analysis, analyze
from jbayes.evaluation.report import Estimate
from jbayes.evaluation.simulation.simulate import Simulation

# A right value is outside its 95% interval once in 20 runs, and outside one twice as wide once in 10,000.
_AGREEMENT_WIDTHS = 2
_ROUNDING = 1e-12


def is_within(value: float, estimate: Estimate, widths: float = 1) -> bool:
    """Whether `value` is in the estimate's interval, stretched by `widths` about the estimate."""
    if value == estimate.value:
        return True
    end = estimate.high if value > estimate.value else estimate.low
    return bool(abs(value - estimate.value) <= widths * abs(end - estimate.value) + _ROUNDING * abs(value))


class Comparison(NamedTuple):
    """`exact` is None where there is no exact form."""

    exact: Analysis | None
    simulated: Simulation

    def figure(self, name: str) -> tuple[Any, Any]:
        """The exact value, or None if it is not known, and the simulated one."""
        exact = getattr(self.exact, name, None)
        return None if exact is None or np.isnan(exact).any() else exact, getattr(self.simulated, name)

    def _has_logs(self) -> bool:
        exact, simulated = self.figure("log_error")
        return exact is not None and min(exact, simulated.value) > -np.inf

    def agrees(self, name: str, widths: float = _AGREEMENT_WIDTHS) -> bool | None:
        """For "error" or "risk". None if there is no exact value, or it is in an interval too wide to test it."""
        value, estimate = self.figure(name)
        if value is None:
            return None
        if name == "error" and value == 0 == estimate.value and self._has_logs():
            value, estimate = self.figure("log_error")
            is_sharp = estimate.high - max(value, estimate.value) < np.log(2) and estimate.low > -np.inf
        else:
            # A risk that underflows has no digits to test.
            is_sharp = estimate.high <= estimate.low + max(abs(value), abs(estimate.value), 2 * np.finfo(float).tiny)
        return is_within(value, estimate, widths) and (True if is_sharp else None)


def compare(simulated: Simulation, model: Classifier, truth: Classifier | None = None) -> Comparison:
    """A simulation of this model beside `analyze`."""
    try:
        return Comparison(analyze(model, truth), simulated)
    except NoExactFormError:
        return Comparison(None, simulated)
