"""What each process of benchmarks/detection.py would otherwise load anew, before they fork."""

import torch._dynamo  # noqa: F401

import benchmarks.through_compare  # noqa: F401
import opcheck.api.torch.comparing  # noqa: F401
from benchmarks.kernels.faults import batches, faults_in
from opcheck.runner.catalogue import load_catalogue

load_catalogue()
for batch in batches():
    faults_in(batch)
