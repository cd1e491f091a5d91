"""Stand-ins for hardware and libraries that the tests cannot have."""
