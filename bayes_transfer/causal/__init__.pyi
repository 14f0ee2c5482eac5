from .frames import order_frames as order_frames
from .pairs import direction as direction
from .proxies import Patches as Patches
from .proxies import Proxy as Proxy
from .simulators import simulate_ink as simulate_ink
from .simulators import simulate_pair as simulate_pair
from .words import Corpus as Corpus
from .words import WordPairClassifier as WordPairClassifier
