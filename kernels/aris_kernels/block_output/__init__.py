"""All of a window transformer's block that follows its attention."""
