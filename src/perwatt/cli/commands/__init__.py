"""One file a command, each with a function of the same name. Heavy imports go inside it, so that --help is quick."""
