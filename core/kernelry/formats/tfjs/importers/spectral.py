"""Fourier transforms of the last axis."""

from kernelry import fft
from kernelry.formats.tfjs.importers.operands import ints
from kernelry.formats.tfjs.registry import imports

imports("FFT")(lambda x: fft.fft(x))
imports("IFFT")(lambda x: fft.ifft(x))
imports("RFFT")(lambda x, length: fft.rfft(x, n=ints(length)[0]))
imports("IRFFT")(lambda x, length: fft.irfft(x, n=ints(length)[0]))
