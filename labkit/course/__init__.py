"""Exercises: the class, and the course's own. They are judged on the result and on analysis, never on a clock."""

from labkit.course.catalogue import EXERCISES, exercise
from labkit.course.judging import Exercise

__all__ = ["EXERCISES", "Exercise", "exercise"]
