import argparse
from pathlib import Path

from models import MODELS, PUBLIC, model_path

names = [*MODELS, *PUBLIC]
parser = argparse.ArgumentParser(prog="python -m models", description="Write example models.")
parser.add_argument("names", nargs="+", choices=names, metavar="NAME", help=", ".join(names))
parser.add_argument("--to", type=Path, default=Path("out"), help="the folder (default: out)")
arguments = parser.parse_args()
for name in arguments.names:
    print(model_path(name, arguments.to))
