#!/bin/sh
# opserve from the shell: sh curl.sh [URL]
set -eu
url=${1:-http://127.0.0.1:8000}

post() {
    curl --silent --show-error --fail-with-body --header "Authorization: Bearer ${OPSERVE_API_KEY:-}" \
        --header "Content-Type: application/json" --data "$2" "$url$1"
    echo
}

# An op with an attribute. The outer list of inputs holds the arguments.
post /v1/ops/LeakyRelu '{"inputs": [[-2, 0, 3]], "attrs": {"alpha": 0.5}}'

# A value and its gradient, for the gradient that arrives at the output.
post /v1/ops/Mul/gradient '{"inputs": {"A": [1, 2], "B": [3, 4]}, "output_grads": [[1, 10]], "wrt": ["A"]}'

# Bytes go in as base64, and then come out as base64. These are the float32 values -1 and 2.
post /v1/ops/Relu '{"inputs": [{"dtype": "float32", "shape": [2], "data": "AACAvwAAAEA="}]}'

# A graph: y = relu(x * x + x).
post /v1/graph/gradient '{
    "inputs": {"x": [-0.5, 3]},
    "nodes": [
        {"op": "Mul", "inputs": ["x", "x"], "outputs": ["square"]},
        {"op": "Add", "inputs": ["square", "x"], "outputs": ["sum"]},
        {"op": "Relu", "inputs": ["sum"], "outputs": ["y"]}
    ],
    "outputs": ["y"]
}'
