"""Time the pickled fits on standard input, after one fit to warm up. `release-speed` runs this.

It imports nothing from the tests, so it works with whichever checkout is first on the path.
"""

import json
import pickle
import sys
import time
import warnings

import bayes_transfer as bt


def timed(estimator, *data):
    fit, start = getattr(bt, estimator)(progressbar=False, random_state=0), time.process_time()
    fit.fit(*data).effects()
    seconds = time.process_time() - start
    return seconds, f"{fit.family_}, {fit.members_[0].posterior.attrs['inference']}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps([bt.__file__, [timed(*case) for case in pickle.load(sys.stdin.buffer)][1:]]))
