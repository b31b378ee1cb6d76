"""Makes the model tests' fixtures: small random checkpoints, and what transformers computes from them."""

import argparse
import re
import shutil
from pathlib import Path

import torch
import transformers

from checkpoints import write_checkpoint
from expected import write_smollm2
from texts import write_tokenizers
from variants import VARIANTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="where to write; FERROFUSE_MODEL_FIXTURES names it to the tests"
    )
    parser.add_argument("--smollm2", metavar="MODEL", help="the folder or hub id of SmolLM2-135M-Instruct")
    parser.add_argument(
        "--only", metavar="PATTERN", default="", help="a regular expression for the names to make"
    )
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    if not arguments.smollm2:
        # These models are too small for threads to pay.
        torch.set_num_threads(1)

    def fresh(name: str) -> Path:
        folder: Path = arguments.folder / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        print(f"making {folder}", flush=True)
        return folder

    for name, variant in VARIANTS.items():
        if re.search(arguments.only, name):
            write_checkpoint(fresh(name), variant)
    if re.search(arguments.only, "tokenizers"):
        write_tokenizers(fresh("tokenizers"))
    if arguments.smollm2:
        write_smollm2(fresh("smollm2"), arguments.smollm2)


main()
