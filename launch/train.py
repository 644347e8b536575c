"""The training job, for launchers that take a script: `deepspeed launch/train.py --deepspeed ds_configs/zero2.json`."""

import sys

from semdec.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
