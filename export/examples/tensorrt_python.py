"""Upscales an image that fits the engine's profile, on the bare TensorRT API.

python export/to_trt.py --dynamic-scale -o model.engine
python export/examples/tensorrt_python.py model.engine in.png out.png 2.7

For an engine built with --arch, import tensorrt_rtx in place of tensorrt.
"""

import sys
from pathlib import Path

import cupy
import cupyx
import numpy as np
import tensorrt as trt
from PIL import Image

engine_path, input_path, output_path, scale = sys.argv[1:]
runtime = trt.Runtime(trt.Logger(trt.Logger.ERROR))
engine = runtime.deserialize_cuda_engine(Path(engine_path).read_bytes())
if engine is None:
    sys.exit("the engine is for another TensorRT or GPU")
context = engine.create_execution_context()

pixels = np.asarray(Image.open(input_path).convert("RGB"), np.float32) / 255
height, width, _ = pixels.shape
image = cupy.asarray(np.ascontiguousarray(pixels.transpose(2, 0, 1)[None]))
box = cupy.asarray([0, 0, width, height], np.float32)
# A shape tensor: it stays on the host. Pinned memory has the alignment that TensorRT requires.
size = cupyx.empty_pinned(2, np.int64)
size[:] = np.floor(np.array([height, width]) * float(scale) + 0.5)
upscaled = cupy.empty((1, 3, *size.tolist()), np.float32)

context.set_tensor_address("size", size.ctypes.data)
for name, array in {"image": image, "box": box, "upscaled": upscaled}.items():
    context.set_tensor_address(name, array.data.ptr)
stream = cupy.cuda.get_current_stream()
if not (context.set_input_shape("image", image.shape) and context.execute_async_v3(stream.ptr)):
    sys.exit("the image or the scale is outside the engine's profile")

result = (upscaled[0].clip(0, 1) * 255).round().astype(np.uint8).transpose(1, 2, 0)
Image.fromarray(result.get()).save(output_path)
