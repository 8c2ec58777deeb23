"""How a child process reaches the emulator."""

from pathlib import Path

EMULATED = f"{Path(__file__).with_name('backend.py')}:Emulated"
PRELUDE = """
import sys
from tests.emulator.backend import *
from opcheck.backends.cupy import generator
from opcheck.backends.cupy.formulas import assign, evaluate
from opcheck.backends.cupy.staging import staging
from opcheck.backends.cupy.tensor import empty
"""
