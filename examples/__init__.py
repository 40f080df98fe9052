"""The simulated plants and recipes behind `interlock demo`."""
