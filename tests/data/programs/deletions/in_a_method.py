import sys

import numpy as np


class Pipeline:
    def run(self):
        parts = {name: np.ones(4 << 20) for name in "abc"}
        self.total = parts["a"].sum() + parts["c"].sum()
        try:
            self.out = np.full(13 << 20, self.total)
            sys.stdin.read()
        except OSError:
            print("no input")
        return self.out[1]


print(Pipeline().run())
