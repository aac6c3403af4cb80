"""The bicubic upsampling to which a network adds its predicted detail."""
