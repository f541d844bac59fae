import argparse
from pathlib import Path

from models import MODELS, model_path

parser = argparse.ArgumentParser(prog="python -m models", description="Write example models.")
parser.add_argument("names", nargs="+", choices=MODELS, metavar="NAME", help=", ".join(MODELS))
parser.add_argument("--to", type=Path, default=Path("out"), help="the folder (default: out)")
arguments = parser.parse_args()
for name in arguments.names:
    print(model_path(name, arguments.to))
