"""Running a graph on this rank's pieces."""
