"""Turning a graph that renders one strip of rows into a loop over all strips.

A decoder's activations are many times the size of its output, and TensorRT holds them whole.
Unrolled strips don't help, since it schedules them side by side.
"""

from typing import Any

STRIP_INPUT = "strip"


def loop_over_strips(graph: Any, count: int, row_axis: int) -> None:
    """Rewrite an `onnx.GraphProto` whose last input is the strip's index, in place.

    Its outputs are the strip and the total height. The first becomes the whole image.
    """
    from onnx import TensorProto, helper

    output, height = (value.name for value in graph.output)
    strip_values, shared_nodes, strip_nodes = {STRIP_INPUT}, [], []
    for node in graph.node:
        if strip_values.isdisjoint(node.input):
            shared_nodes.append(node)
        else:
            strip_nodes.append(node)
            strip_values.update(node.output)
            node.output[:] = ["strip_pixels" if name == output else name for name in node.output]

    output_type = graph.output[0].type.tensor_type
    declare = helper.make_tensor_value_info
    body = helper.make_graph(
        [*strip_nodes, helper.make_node("Identity", ["condition"], ["next_condition"])],
        "render_strip",
        [declare(STRIP_INPUT, TensorProto.INT64, []), declare("condition", TensorProto.BOOL, [])],
        [
            declare("next_condition", TensorProto.BOOL, []),
            declare("strip_pixels", output_type.elem_type, [None] * 4),
        ],
    )
    constants = {"first_row": [0], "row_axis": [row_axis], "joined_rows": [-1]}
    graph.initializer.append(helper.make_tensor("strip_count", TensorProto.INT64, [], [count]))
    graph.initializer.append(helper.make_tensor("always", TensorProto.BOOL, [], [True]))
    graph.initializer.extend(
        helper.make_tensor(name, TensorProto.INT64, [1], values)
        for name, values in constants.items()
    )
    # The loop stacks its strips along a new first axis, which moves to before the rows.
    order = [*range(1, row_axis + 1), 0, *range(row_axis + 1, 5)]
    create_node = helper.make_node
    nodes = [
        *shared_nodes,
        create_node("Loop", ["strip_count", "always"], ["strips"], body=body),
        create_node("Transpose", ["strips"], ["ordered_strips"], perm=order),
        create_node("Shape", ["ordered_strips"], ["leading_axes"], end=row_axis),
        create_node("Shape", ["ordered_strips"], ["trailing_axes"], start=row_axis + 2),
        create_node("Concat", ["leading_axes", "joined_rows", "trailing_axes"], ["joined"], axis=0),
        create_node("Reshape", ["ordered_strips", "joined"], ["all_rows"]),
        create_node("Slice", ["all_rows", "first_row", height, "row_axis"], [output]),
    ]
    output_type.shape.dim[row_axis].Clear()
    del graph.node[:], graph.input[-1], graph.output[1]
    graph.node.extend(nodes)
