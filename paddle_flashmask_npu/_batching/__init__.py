"""Documents, samples and bin packing, behind the padding, packing and collator modules. They import no Paddle."""
