"""Finds an input that drives a model somewhere forbidden, or proves that there is none.

    lowering    ONNX graph -> Program (builder, forms, operators, ops_*)
    exposed     checks of that Program against the runtime
    intervals   bounds on every variable, and where NaN can arise
    clamps      rules that follow from clamps alone
    attack      gradient search
    search      branch and bound, over the compiled kernel_* modules
    safety      the envelope gate's questions, in machine arithmetic (witness)
    verify      VNN-LIB's questions (vnnlib), in real arithmetic

docs/gates/envelope.md gives the soundness argument.
"""
