"""Many stochastic runs at once, and estimates from them."""
