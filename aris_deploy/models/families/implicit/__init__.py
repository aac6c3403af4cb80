"""LIIF, LTE and Meta-SR: an encoder, and a function of position that decodes its features."""
