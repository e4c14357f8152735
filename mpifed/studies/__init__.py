"""Studies that are built on the runtime, each behind a command of its own."""
