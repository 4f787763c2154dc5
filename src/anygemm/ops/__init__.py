"""The public functions: each checks its arguments, describes a problem and runs its plan."""
