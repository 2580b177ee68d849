"""The three kinds of thing that can be built, measured and tuned."""
