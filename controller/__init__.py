"""What runs on the machine. Never imports torch."""
