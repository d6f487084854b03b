"""Jobs, and the memory and threads that they run on. Nothing here knows of HTTP."""
