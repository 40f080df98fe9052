"""Files and their formats: slots, candidates, tables, export, confinement, the store and releases."""
