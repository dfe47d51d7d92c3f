"""What touches the machine: atomic writes, undo records, signals, the shell, and keeping secrets out."""
