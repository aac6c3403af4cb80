// Upscales an image of any size, tile by tile and without seams.
//     aris export --dynamic-scale -o model.onnx
//     upscale model.onnx in.ppm out.ppm 2.7

#include <onnxruntime_cxx_api.h>

#include <filesystem>
#include <iostream>
#include <nlohmann/json.hpp>

#include "image.hpp"

constexpr int TILE_SIZE = 256;  // output pixels; even, so that every tile begins on a query

// One tile, along one axis.
struct TileSpan {
    int first, count;                // the output pixels to request
    int first_source, source_count;  // the input pixels to pass
    float start, end;                // the output range's edges, in input coordinates

    TileSpan(int tile_start, int length, int source_length, int halo, int tail_halo) {
        const double step = double(source_length) / length;
        first = std::max(tile_start - 2 * tail_halo, 0);
        const int stop = std::min(tile_start + TILE_SIZE + 2 * tail_halo, length + length % 2);
        count = stop - first;
        first_source = std::max(int(std::floor(first * step)) - 1 - halo, 0);
        source_count = std::min(int(std::ceil(stop * step)) + 1 + halo, source_length) - first_source;
        start = float(first * step - first_source);
        end = float(stop * step - first_source);
    }
};

Image run_tile(Ort::Session& session, Image& source, const TileSpan& rows,
               const TileSpan& columns) {
    Image tile(rows.source_count, columns.source_count), result(rows.count, columns.count);
    for (int channel = 0; channel < 3; ++channel)
        for (int y = 0; y < tile.height; ++y)
            std::copy_n(&source.at(channel, rows.first_source + y, columns.first_source),
                        tile.width, &tile.at(channel, y, 0));

    const auto host = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    auto create_tensor = [&](auto& values, std::vector<int64_t> shape) {
        return Ort::Value::CreateTensor(host, values.data(), values.size(), shape.data(), shape.size());
    };
    std::vector<int64_t> size{rows.count, columns.count};
    std::vector<float> box{columns.start, rows.start, columns.end, rows.end};
    Ort::Value inputs[]{create_tensor(tile.values, {1, 3, tile.height, tile.width}),
                        create_tensor(size, {2}), create_tensor(box, {4})};
    Ort::Value output = create_tensor(result.values, {1, 3, result.height, result.width});
    const char *input_names[]{"image", "size", "box"}, *output_name = "upscaled";
    session.Run(Ort::RunOptions{}, input_names, inputs, 3, &output_name, &output, 1);
    return result;
}

int main(int argc, char** argv) try {
    if (argc != 5) throw std::runtime_error("usage: upscale MODEL.onnx IN.ppm OUT.ppm SCALE");
    Ort::Env environment(ORT_LOGGING_LEVEL_ERROR);
    Ort::Session session(environment, std::filesystem::path(argv[1]).c_str(), Ort::SessionOptions{});
    const auto manifest_json = session.GetModelMetadata().LookupCustomMetadataMapAllocated(
        "aris_deploy", Ort::AllocatorWithDefaultOptions{});
    if (!manifest_json) throw std::runtime_error("the model was not made by `aris export`");
    const auto manifest = nlohmann::json::parse(manifest_json.get());
    if (manifest["tiling"]["halo"].is_null() || manifest["uint8"] || session.GetInputCount() != 3 ||
        manifest["tiling"].value("tail_scale", 2) != 2)
        throw std::runtime_error("this example takes a float, dynamic-scale model like the bundled one");
    const int halo = manifest["tiling"]["halo"], tail_halo = manifest["tiling"]["tail_halo"];

    Image source = read_ppm(argv[2]);
    const double scale = std::stod(argv[4]);
    Image target(scale_length(source.height, scale), scale_length(source.width, scale));
    for (int top = 0; top < target.height; top += TILE_SIZE)
        for (int left = 0; left < target.width; left += TILE_SIZE) {
            const TileSpan rows(top, target.height, source.height, halo, tail_halo);
            const TileSpan columns(left, target.width, source.width, halo, tail_halo);
            Image tile_output = run_tile(session, source, rows, columns);
            for (int channel = 0; channel < 3; ++channel)
                for (int y = top; y < std::min(top + TILE_SIZE, target.height); ++y)
                    std::copy_n(&tile_output.at(channel, y - rows.first, left - columns.first),
                                std::min(TILE_SIZE, target.width - left), &target.at(channel, y, left));
        }
    write_ppm(argv[3], target);
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
