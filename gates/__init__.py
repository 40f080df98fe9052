"""The gates: (model, data, policy) -> result. No database, no network."""
