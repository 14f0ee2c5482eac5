from . import classical as classical
