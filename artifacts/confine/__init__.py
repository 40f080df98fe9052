"""Runs a candidate's code where it can reach nothing but what it is given.

A worker's `client` starts one `server`, which holds torch and no data. For each job the server forks a `warden`,
which forks the child, and the child gives up its rights (`landlock`, `seccomp`) before any foreign code runs.
"""
