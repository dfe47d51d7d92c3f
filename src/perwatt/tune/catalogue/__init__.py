"""Which knobs are worth trying on a rig, and why the others are not."""
