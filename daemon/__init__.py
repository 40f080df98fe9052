"""The service: lifecycle, ledger, inbox, workers, HTTP and the command line."""
