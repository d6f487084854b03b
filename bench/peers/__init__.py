"""What the other servers run. These files are loaded in the peers' own environments."""
