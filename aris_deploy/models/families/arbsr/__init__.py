"""ArbSR (Wang et al. 2021): RCAN with scale-aware adapters and a scale-aware upsampler."""
