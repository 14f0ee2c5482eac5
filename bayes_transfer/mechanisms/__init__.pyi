from .estimator import CompetingExperts as CompetingExperts
from .estimator import SpecialisationWarning as SpecialisationWarning
from .simulator import MECHANISMS as MECHANISMS
from .simulator import distort as distort
