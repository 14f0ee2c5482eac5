from .corpus import Corpus as Corpus
from .frames import order_frames as order_frames
from .ink import simulate_ink as simulate_ink
from .pairs import direction as direction
from .proxies import Patches as Patches
from .proxies import Proxy as Proxy
from .simulator import simulate_pair as simulate_pair
from .words import WordPairClassifier as WordPairClassifier
