from . import classical as classical
from .evaluation import leave_one_environment_out as leave_one_environment_out
from .simulators import simulate_environments as simulate_environments
