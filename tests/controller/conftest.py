from release_site import site  # noqa: F401
