"""Step rules, stopping, and the iteration loop of a deterministic solve."""
