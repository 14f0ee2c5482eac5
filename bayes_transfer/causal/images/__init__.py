"""The direction of time in a set of video frames."""
