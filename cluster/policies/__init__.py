"""The decisions made from measured statistics. Serve and the simulator call the same code."""
