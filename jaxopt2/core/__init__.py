"""What every layer shares: pytree arithmetic, tracing, the optimiser protocol and input checks."""
