"""Running two models on the same data, and judging the difference: tasks, mergeable metrics and the gate."""
