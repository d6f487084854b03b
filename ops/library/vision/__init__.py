"""Images read at places that the data chooses, and the boxes of detectors."""
