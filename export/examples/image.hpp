// Binary PPM files, so that the examples need no image library.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

// Planar RGB in 0..1, as the graph takes and returns it.
struct Image {
    int height, width;
    std::vector<float> values;

    Image(int height, int width)
        : height(height), width(width), values(std::size_t{3} * height * width) {}

    float& at(int channel, int y, int x) {
        return values[(std::size_t(channel) * height + y) * width + x];
    }
};

inline Image read_ppm(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    std::string magic;
    int width = 0, height = 0, max_value = 0;
    file >> magic;
    while (file >> std::ws && file.peek() == '#') file.ignore(1 << 20, '\n');
    file >> width >> height >> max_value;
    if (magic != "P6" || max_value != 255 || width < 1 || height < 1)
        throw std::runtime_error(path + " is not an 8-bit binary PPM");
    file.get();
    Image image(height, width);
    for (int y = 0; y < height; ++y)
        for (int x = 0; x < width; ++x)
            for (int channel = 0; channel < 3; ++channel)
                image.at(channel, y, x) = file.get() / 255.0f;
    if (!file) throw std::runtime_error(path + " is truncated");
    return image;
}

inline void write_ppm(const std::string& path, Image& image) {
    if (!std::all_of(image.values.begin(), image.values.end(),
                     [](float value) { return std::isfinite(value); }))
        throw std::runtime_error("the result is not finite: export in a higher precision");
    std::ofstream file(path, std::ios::binary);
    file << "P6\n" << image.width << ' ' << image.height << "\n255\n";
    for (int y = 0; y < image.height; ++y)
        for (int x = 0; x < image.width; ++x)
            for (int channel = 0; channel < 3; ++channel)
                file.put(char(std::lround(255 * std::clamp(image.at(channel, y, x), 0.0f, 1.0f))));
    if (!file.flush()) throw std::runtime_error("cannot write " + path);
}

inline int scale_length(int length, double scale) {
    if (!(scale >= 1 && length * scale < 1e6))
        throw std::runtime_error("SCALE is out of range: " + std::to_string(scale));
    return int(std::floor(length * scale + 0.5));
}
