"""Users' files as text: read through their layers of quoting, and changed without moving another byte."""
