// Upscales an image that fits the engine's profile, in one call.
//     python export/to_trt.py --dynamic-scale -o model.engine
//     upscale model.engine in.ppm out.ppm 2.7

#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <iostream>
#include <iterator>
#include <memory>

#include "image.hpp"

struct Logger : nvinfer1::ILogger {
    void log(Severity severity, const char* message) noexcept override {
        if (severity <= Severity::kERROR) std::cerr << message << '\n';
    }
};

void check_condition(bool succeeded, const std::string& message) {
    if (!succeeded) throw std::runtime_error(message);
}

void check_cuda(cudaError_t status) {
    check_condition(status == cudaSuccess, cudaGetErrorString(status));
}

// A copy of `values` on the device.
auto copy_to_device(const std::vector<float>& values, cudaStream_t stream) {
    void* address = nullptr;
    const std::size_t bytes = values.size() * sizeof(float);
    check_cuda(cudaMalloc(&address, bytes));
    std::unique_ptr<void, decltype(&cudaFree)> owner(address, cudaFree);
    check_cuda(cudaMemcpyAsync(address, values.data(), bytes, cudaMemcpyHostToDevice, stream));
    return owner;
}

int main(int argc, char** argv) try {
    check_condition(argc == 5, "usage: upscale MODEL.engine IN.ppm OUT.ppm SCALE");
    std::ifstream file(argv[1], std::ios::binary);
    const std::vector<char> plan(std::istreambuf_iterator<char>(file), {});
    Logger logger;
    std::unique_ptr<nvinfer1::IRuntime> runtime(nvinfer1::createInferRuntime(logger));
    check_condition(bool(runtime), "TensorRT cannot start");
    std::unique_ptr<nvinfer1::ICudaEngine> engine(runtime->deserializeCudaEngine(plan.data(), plan.size()));
    check_condition(bool(engine), "the engine is missing, or is for another TensorRT or GPU");
    check_condition(engine->getTensorDataType("image") == nvinfer1::DataType::kFLOAT,
                    "export without --uint8");
    std::unique_ptr<nvinfer1::IExecutionContext> context(engine->createExecutionContext());
    check_condition(bool(context), "the engine does not fit in memory");

    Image source = read_ppm(argv[2]);
    const double scale = std::stod(argv[4]);
    Image target(scale_length(source.height, scale), scale_length(source.width, scale));
    cudaStream_t stream;
    check_cuda(cudaStreamCreate(&stream));
    const std::vector<float> full_box{0, 0, float(source.width), float(source.height)};
    auto image = copy_to_device(source.values, stream), box = copy_to_device(full_box, stream);
    auto upscaled = copy_to_device(target.values, stream);
    // A shape tensor: it stays on the host. TensorRT requires every address aligned.
    alignas(256) int64_t size[]{target.height, target.width};

    check_condition(context->setInputShape("image", nvinfer1::Dims4{1, 3, source.height, source.width}) &&
                        context->setTensorAddress("image", image.get()) &&
                        context->setTensorAddress("size", size) &&
                        context->setTensorAddress("box", box.get()) &&
                        context->setTensorAddress("upscaled", upscaled.get()) && context->enqueueV3(stream),
                    "the image or the scale is outside the engine's profile");
    check_cuda(cudaMemcpyAsync(target.values.data(), upscaled.get(), target.values.size() * sizeof(float),
                               cudaMemcpyDeviceToHost, stream));
    check_cuda(cudaStreamSynchronize(stream));
    check_cuda(cudaStreamDestroy(stream));
    write_ppm(argv[3], target);
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
