"""Error and risk by Monte Carlo. `simulate` chooses among these, and `units` and `drawing` run them.

counting, host_counting          plain Monte Carlo
importance, tilting              a few classes: importance sampling from a defensive mixture of exponential tilts,
                                 or from the truth itself, which is conditional Monte Carlo (Rao-Blackwellisation)
conditional                      conditional Monte Carlo for many classes
sampler_check                    the test that a user's sampler agrees with its density, for the conditional method
pairwise_importance,
  pairwise_proposals, tail_laws  many classes: importance sampling of the union of each class's pairwise errors
derivatives, discontinuities     pathwise and likelihood-ratio gradients, and the cases in which they fail
"""
