"""Writes a transformer with failing kernels planted in it, and prints the flags that it fails with."""

import argparse
import shlex

import onnx

from models.cases import CASES
from models.haystack import haystack, shape_flags
from models.kernels import KERNELS

parser = argparse.ArgumentParser(prog="python -m models", description=__doc__)
parser.add_argument("out")
parser.add_argument("kernels", nargs="+", choices=list(CASES), metavar="KERNEL", help=", ".join(CASES))
parser.add_argument("--blocks", type=int, default=50, help="20 nodes each; 0 writes the first kernel alone")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
proto = haystack(args.kernels, args.blocks, args.seed) if args.blocks else KERNELS[args.kernels[0]]()
onnx.save(proto, args.out)
print(shlex.join([*(flag for name in args.kernels for flag in CASES[name].flags), *shape_flags(proto)]))
