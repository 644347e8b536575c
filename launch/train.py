"""Runs `semdec train`, for launchers that need a script.

For example: `deepspeed launch/train.py --deepspeed ds_configs/zero2.json`
"""

import sys

from semdec.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
