"""halve.py IN OUT: store an ONNX encoder's matrices as tensor cores read them.

The compiler's flags alone would have each module convert the weights as it loads, and
keep a copy of its own. These are used where they are, so that modules share them.
"""

import sys
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, numpy_helper
from onnx.helper import make_node


def halved(product: NodeProto, weight: TensorProto) -> Iterator[NodeProto]:
    """The same product in f16, with the axis that it sums over innermost."""
    matrix = numpy_helper.to_array(weight).T.astype(np.float16)
    weight.CopyFrom(numpy_helper.from_array(matrix, weight.name))
    result = product.output[0]
    left, right, half = (f"{result}.{part}" for part in ("left", "right", "half"))
    yield make_node("Cast", [product.input[0]], [left], to=TensorProto.FLOAT16)
    yield make_node("Transpose", [weight.name], [right])
    yield make_node("MatMul", [left, right], [half])
    yield make_node("Cast", [half], [result], to=TensorProto.FLOAT)


def main(source: str, target: str) -> None:
    model = onnx.load(source)
    weights = {weight.name: weight for weight in model.graph.initializer}
    nodes: list[NodeProto] = []
    for node in model.graph.node:
        if node.op_type == "MatMul" and node.input[1] in weights:
            nodes.extend(halved(node, weights.pop(node.input[1])))
            continue
        # Axis 3 is attention's last. Unless it says so, a later opset puts reshapes
        # around it, which keep it from fusing with the mask.
        if node.op_type == "Softmax" and [it.i for it in node.attribute] == [3]:
            node.attribute[0].i = -1
        nodes.append(node)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    onnx.save(model, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
