"""Check that the pretrained ResNets rank the same five classes first as in ONNX Runtime."""

import argparse
import sys

import numpy as np
from cases import PHOTOGRAPHS, PRETRAINED, SHAPES, Array, export_missing, model_path, photograph
from engines import ENGINES

THREADS = 2


def top_five(scores: Array) -> list[int]:
    return [int(index) for index in np.argsort(-scores[0])[:5]]


def count_mismatches(case: str, engine: str) -> int:
    model, shape = model_path(case), SHAPES[case]
    run, reference = (ENGINES[name](model, shape, THREADS) for name in (engine, "onnxruntime"))
    mismatches = 0
    for name in PHOTOGRAPHS:
        array = photograph(name, *shape[2:])
        actual, expected = top_five(run(array)), top_five(reference(array))
        verdict = "the same" if actual == expected else f"but ONNX Runtime gives {expected}"
        print(f"{case}, {name}: {actual}, {verdict}")
        mismatches += actual != expected
    return mismatches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=list(ENGINES), default="fewmul")
    args = parser.parse_args()

    export_missing(PRETRAINED)
    if mismatches := sum(count_mismatches(case, args.engine) for case in PRETRAINED):
        sys.exit(f"{args.engine} differs from ONNX Runtime in {mismatches} rankings")


if __name__ == "__main__":
    main()
