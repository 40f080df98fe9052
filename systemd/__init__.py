"""Units, sysusers and tmpfiles for systemd."""
