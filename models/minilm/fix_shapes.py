"""fix_shapes.py IN OUT SIZE...: give every input of an ONNX model one fixed shape."""

import sys

import onnx


def main(source: str, target: str, *sizes: str) -> None:
    model = onnx.load(source)
    for value in [*model.graph.input, *model.graph.output]:
        for dimension, size in zip(
            value.type.tensor_type.shape.dim, sizes, strict=False
        ):
            dimension.dim_value = int(size)
    onnx.save(model, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
