"""The planner: pure functions from a problem and a device's caps to dispatches."""

from anygemm.planner.choose import plan

__all__ = ["plan"]
