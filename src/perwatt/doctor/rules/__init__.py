"""Every diagnosis rule. A rule is a pure function from evidence to outcomes: see `doctor/rule.py`."""
