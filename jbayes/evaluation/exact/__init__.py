"""Error and risk with no sampling. `methods` chooses among these, and `analysis` makes the report.

two_classes, quadratic_forms     tails of the generalised chi-square law, by saddle-point contour integration
one_feature                      thresholds on a line, by bisection
three_classes, craig             bivariate normal orthants, by Craig's form
polygons, power_diagram, craig   the cells of a power diagram in a plane, by Craig's form
two_features, quadrature,
  scan_lines, margins            any regions in a plane, by adaptive Gauss-Legendre quadrature over scan lines
enumerated                       discrete classes, by a sum over their support
"""
