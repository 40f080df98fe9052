"""Statistics that know nothing of slots or models. Importing them loads no scipy."""
