"""Documents, samples and bin packing, behind the padding, packing and collator modules. NumPy only."""
