"""A backend for torch.compile that counts its graphs, and can get them wrong."""

import sys

import torch


class Compiler:
    """Its graphs are off by 1% from the one numbered `wrong_from` on."""

    def __init__(self, wrong_from=sys.maxsize):
        self.wrong_from, self.graphs, self.runs = wrong_from, 0, 0

    def __call__(self, graph, inputs):
        factor = 1.01 if self.graphs >= self.wrong_from else 1
        self.graphs += 1

        def run(*arguments):
            self.runs += 1
            return [y * factor for y in graph(*arguments)]

        return run


def tanh(x):
    return x.tanh()


def compiled(wrong_from=sys.maxsize, function=tanh):
    return torch.compile(function, backend=Compiler(wrong_from), dynamic=False)
