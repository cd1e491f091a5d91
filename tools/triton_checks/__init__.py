"""The compiling steps of tools/check-triton."""
