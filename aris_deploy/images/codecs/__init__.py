"""The calls to each format's library. `reading` and `writing` select among them."""
