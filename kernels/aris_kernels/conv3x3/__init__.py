"""The narrow, bias-free convolutions of the conv backbone. `linear.reference` is the reference."""
