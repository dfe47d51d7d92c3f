"""Fewer joules per token. The public interface is the `perwatt` command and its JSON; these modules are internal."""
