"""Two simulated fusion machines, and the candidates that `interlock demo` trains for them."""
