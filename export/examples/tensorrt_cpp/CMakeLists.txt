cmake_minimum_required(VERSION 3.20)
project(aris_tensorrt CXX)

# Point CMAKE_PREFIX_PATH at TensorRT and CUDA, unless they are installed for the whole system.
# Link the library that built the engine: TensorRT, or TensorRT for RTX.
find_path(TENSORRT_INCLUDE NvInferRuntime.h REQUIRED)
find_library(TENSORRT_LIBRARY NAMES nvinfer nvinfer_10 nvinfer_11 tensorrt_rtx REQUIRED)
find_path(CUDA_INCLUDE cuda_runtime_api.h HINTS /usr/local/cuda/include REQUIRED)
find_library(CUDA_RUNTIME cudart HINTS /usr/local/cuda/lib64 REQUIRED)

add_executable(upscale main.cpp)
target_compile_features(upscale PRIVATE cxx_std_17)
target_include_directories(upscale PRIVATE .. ${TENSORRT_INCLUDE} ${CUDA_INCLUDE})
target_link_libraries(upscale PRIVATE ${TENSORRT_LIBRARY} ${CUDA_RUNTIME})
