"""Sound and faulty kernels, for the benchmarks and the tests."""

from benchmarks.kernels import faulty, faulty_layers, sound, sound_layers

FAULTS = faulty.FAULTS | faulty_layers.FAULTY_LAYERS
SOUND = sound.SOUND | sound_layers.SOUND_LAYERS
