cmake_minimum_required(VERSION 3.20)
project(aris_onnxruntime CXX)

# Point CMAKE_PREFIX_PATH at ONNX Runtime's release archive or at a conda environment.
find_path(ORT_INCLUDE onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ORT_LIBRARY onnxruntime REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(upscale main.cpp)
target_compile_features(upscale PRIVATE cxx_std_17)
target_include_directories(upscale PRIVATE .. ${ORT_INCLUDE})
# Conda's build needs the C++ library in its own directory, which may be newer than the compiler's.
cmake_path(GET ORT_LIBRARY PARENT_PATH ORT_DIRECTORY)
target_link_directories(upscale PRIVATE ${ORT_DIRECTORY})
target_link_libraries(upscale PRIVATE ${ORT_LIBRARY} nlohmann_json::nlohmann_json)
