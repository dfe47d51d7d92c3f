"""The streaming client and the load driver."""
