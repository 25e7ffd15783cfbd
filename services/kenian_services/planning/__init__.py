"""Pure functions from a spec, and the trials finished so far, to the next trials or the result."""
