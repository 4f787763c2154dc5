"""A device made of NumPy, which runs programs under a profile and raises where a GPU would not."""

from anygemm.backends.simulator.device import Simulator, adapters
from anygemm.backends.simulator.errors import SimulationError
from anygemm.backends.simulator.profile import PROFILE_NAMES, Profile, load_profile

__all__ = ["PROFILE_NAMES", "Profile", "SimulationError", "Simulator", "adapters", "load_profile"]
