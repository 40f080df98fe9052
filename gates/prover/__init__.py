"""Finds an input that drives a model somewhere forbidden, or proves that there is none.

    lowering    ONNX graph -> Program (builder, ops_*)
    intervals   bounds on every variable, and where NaN can arise
    clamps      rules that follow from clamps alone
    attack      gradient search
    search      branch and bound, over the compiled kernel_* modules
    safety      the envelope gate's questions, in machine arithmetic
    verify      VNN-LIB's questions (vnnlib), in real arithmetic

Only `search` needs numba. docs/gates/envelope.md gives the soundness argument.
"""
