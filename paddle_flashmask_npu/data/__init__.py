"""What padding, packing and the collator are built from. Nothing here is public."""
