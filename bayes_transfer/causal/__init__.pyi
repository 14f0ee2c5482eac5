from .images.frames import order_frames as order_frames
from .images.ink import simulate_ink as simulate_ink
from .pairs import direction as direction
from .proxies import Patches as Patches
from .proxies import Proxy as Proxy
from .scatter.simulator import simulate_pair as simulate_pair
from .words.classifier import WordPairClassifier as WordPairClassifier
from .words.corpus import Corpus as Corpus
