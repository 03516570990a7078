"""A stand-in for LSF, written from its manual and its users' reports. See docs/internals/what-is-tested.md."""
