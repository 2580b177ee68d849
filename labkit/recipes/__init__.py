"""Schedules with knobs, chosen from the shape of an expression and the properties of a target."""
