"""Pure rules, a subject a file. Each yields findings, what it ruled out, or what it would take to decide."""
