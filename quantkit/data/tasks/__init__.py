"""Readers of the data that a task scores: questions with their answers, tagged words, and queries with documents."""
