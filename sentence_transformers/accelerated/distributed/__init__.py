"""Working across ranks: the process group, the launcher's environment, and ways to divide work."""
