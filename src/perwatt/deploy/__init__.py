"""What runs under given settings, and the files that say so."""
