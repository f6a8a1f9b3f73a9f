"""A model as an ONNX graph, derived from the trace of its formulas for one row.

`passes` chooses what to trace, and `tiles` loops it over the rows. `tracing` turns each of JAX's primitives into
operations on `tensors`, with `control` for loops and `lowering` for what ONNX lacks. `graph` collects the nodes.
"""
