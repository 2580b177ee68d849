"""The two ways to state an algorithm: tensor expressions and function objects."""
